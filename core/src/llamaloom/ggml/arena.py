"""Makes ggml tensors and graphs. Shapes are in numpy's order here, the reverse of ggml's."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import ComputeError, PluginError
from .library import Handle, ffi, lib, text
from .types import TYPES, TYPES_BY_NAME, TensorType

Shape = tuple[int, ...]
_TENSOR_BYTES = lib.ggml_tensor_overhead()
_MAX_SOURCES = 9
# The tensors of a growing arena's context, and the most that a call makes.
_BLOCK, _SPARE = 2048, 8
_EVERY_THREAD = -1


def _extents(shape: Shape) -> Shape:
    return (*shape[::-1], 1, 1, 1)[:4]


def _used(context: Handle) -> int:
    return int(lib.ggml_used_mem(context) // _TENSOR_BYTES)


@functools.cache
def _function(name: str) -> Any:
    return getattr(lib, "ggml_" + name)


def operation_name(node: Handle) -> str:
    return text(lib.ggml_op_desc(node))


class Arena:
    """The descriptions of ggml tensors and graphs, with no data.

    With a `capacity` they are in one ggml context. Without, it adds contexts as it needs them.
    """

    def __init__(self, capacity: int | None = None) -> None:
        self._grows = capacity is None
        self._calls_left = 0  # That the last context surely has room for.
        self._memory: dict[Handle, NDArray[np.uint8]] = {}
        self._contexts = [self._open((_BLOCK if capacity is None else capacity) * _TENSOR_BYTES)]
        self._finished: dict[Handle, NDArray[np.uint8]] = {}
        self._parameters: list[Handle] = []
        self.customs: list[Handle] = []
        """Nodes that call a function of this process, and so can run only on its CPU."""

    def _open(self, size: int) -> Handle:
        # ggml would abort if its own allocation failed. Pages that are not used cost nothing.
        try:
            memory = np.empty(size + _TENSOR_BYTES, np.uint8)
        except MemoryError:
            raise ComputeError("Not enough memory to describe a graph. Free some.") from None
        context = ffi.gc(lib.ggml_init([len(memory), ffi.from_buffer(memory), True]), lib.ggml_free)
        self._memory[context] = memory
        return context

    @property
    def context(self) -> Handle:
        """The context for the next tensor."""
        if self._grows:
            if not self._calls_left:
                if _used(self._contexts[-1]) > _BLOCK - _SPARE:
                    self._contexts.append(self._open(_BLOCK * _TENSOR_BYTES))
                self._calls_left = (_BLOCK - _used(self._contexts[-1])) // _SPARE
            self._calls_left -= 1
        return self._contexts[-1]

    @property
    def count(self) -> int:
        """The next tensor's index. Each context leaves its last few indices unused."""
        return (len(self._contexts) - 1) * _BLOCK + _used(self._contexts[-1])

    def computed(self, numbers: range) -> Iterator[Handle]:
        """The tensors with these indices that compute a result, and so are no views or inputs."""
        for number in numbers:
            block, index = divmod(number, _BLOCK) if self._grows else (0, number)
            if index < _used(context := self._contexts[block]):
                first = ffi.cast("char *", lib.ggml_get_first_tensor(context))
                tensor = ffi.cast("struct ggml_tensor *", first + index * _TENSOR_BYTES)
                if tensor.op != lib.GGML_OP_NONE and not tensor.view_src:
                    yield tensor

    def rewind(self) -> None:
        """Undo what was done to the tensors and the graph since the first call."""
        for context, memory in self._memory.items():
            if (finished := self._finished.get(context)) is None:
                self._finished[context] = memory[: lib.ggml_used_mem(context)].copy()
            else:
                memory[: len(finished)] = finished

    def op(self, name: str, *arguments: Any) -> Handle:
        """Call `ggml_<name>`. None is a null pointer."""
        values = [ffi.NULL if value is None else value for value in arguments]
        return _function(name)(self.context, *values)

    def custom(
        self,
        function: int,
        parameters: Any,
        sources: Sequence[Handle | None],
        shape: Shape,
        kind: str = "F32",
    ) -> Handle:
        """See `hookspecs.kernels.Graph`."""
        if len(sources) > _MAX_SOURCES:
            raise PluginError(
                f"A kernel has {len(sources)} sources, and ggml allows {_MAX_SOURCES}. "
                "This is a mistake in the backend's plugin."
            )
        self._parameters.append(ffi.NULL if parameters is None else ffi.from_buffer(parameters))
        node = lib.ggml_custom_4d(
            self.context,
            TYPES_BY_NAME[kind].id,
            *_extents(shape),
            [source or ffi.NULL for source in sources],
            len(sources),
            ffi.cast("ggml_custom_op_t", function),
            _EVERY_THREAD,
            self._parameters[-1],
        )
        self.customs.append(node)
        return node

    def tensor(self, kind: TensorType, shape: Shape, *, name: str = "") -> Handle:
        tensor = lib.ggml_new_tensor_4d(self.context, kind.id, *_extents(shape))
        return lib.ggml_set_name(tensor, name.encode())

    def input(self, kind: TensorType, shape: Shape, *, name: str) -> Handle:
        tensor = self.tensor(kind, shape, name=name)
        lib.ggml_set_input(tensor)
        return tensor

    def is_dense(self, tensor: Handle) -> bool:
        return bool(lib.ggml_is_contiguous(tensor))

    def reshape(self, tensor: Handle, shape: Shape) -> Handle:
        if not self.is_dense(tensor):
            tensor = lib.ggml_cont(self.context, tensor)
        return lib.ggml_reshape_4d(self.context, tensor, *_extents(shape))

    def view(self, tensor: Handle, shape: Shape, strides: Shape = (), *, offset: int = 0) -> Handle:
        """Part of a tensor. Strides and the offset count values, in whole blocks.

        `strides` leaves out the last axis, which is dense. Without it, all axes are.
        """
        strides = strides or tuple(math.prod(shape[axis:]) for axis in range(1, len(shape)))
        whole = shape[0] * (strides[0] if strides else 1)
        kind = TYPES[tensor.type]
        counts = (*(*strides[::-1], whole, whole, whole)[:3], offset)
        steps = [count // kind.block * kind.block_bytes for count in counts]
        return lib.ggml_view_4d(self.context, tensor, *_extents(shape), *steps)

    def swap_outer(self, tensor: Handle) -> Handle:
        """View (a, b, c) as (b, a, c)."""
        return lib.ggml_permute(self.context, tensor, 0, 2, 1, 3)

    def product_in_f32(self, a: Handle, b: Handle) -> Handle:
        """b @ a.T, summed in F32 even where a device would use F16."""
        return self.accumulating(lib.ggml_mul_mat(self.context, a, b), "f32")

    def accumulating(self, product: Handle, kind: Literal["bf16", "f32"]) -> Handle:
        """Set the narrowest type that a backend may sum a product in."""
        lib.ggml_prec_set_acc(product, lib.GGML_PREC_F32 if kind == "f32" else lib.GGML_PREC_BF16)
        return product

    def forbid_four_bit_activations(self, product: Handle) -> None:
        lib.ggml_prec_set_src(product, lib.GGML_PREC_Q8, 1)

    def hadamard_product(self, matrix: Handle, x: Handle) -> Handle:
        """x @ matrix, which is Sylvester's and orthonormal. Most backends then use an FWHT."""
        product = self.product_in_f32(matrix, x)
        lib.ggml_mul_mat_set_hint(product, lib.GGML_HINT_SRC0_IS_HADAMARD)
        return product

    def softmax(
        self, scores: Handle, mask: Handle, *, scale: float, sinks: Handle, alibi: float = 0
    ) -> Handle:
        result = lib.ggml_soft_max_ext(self.context, scores, mask, scale, alibi)
        lib.ggml_soft_max_add_sinks(result, sinks or ffi.NULL)
        return result

    def flash_attention(
        self,
        *qkv: Handle,
        mask: Handle,
        scale: float,
        soft_cap: float,
        sinks: Handle,
        alibi: float = 0,
        lists: Handle = None,
    ) -> Handle:
        """With row `lists`, the mask's columns are the keys and values that they name."""
        factors = scale, alibi, soft_cap
        if lists:
            result = lib.ggml_flash_attn_ext_rows(self.context, *qkv, mask, lists, *factors)
        else:
            result = lib.ggml_flash_attn_ext(self.context, *qkv, mask, *factors)
        # A GPU's scratch memory for this node grows with these two sizes. ggml's RPC client keeps
        # a worker's answer by the node's own shape and parameters, so they go in unused ones.
        result.op_params[14], result.op_params[15] = qkv[1].ne[1], lists.ne[0] if lists else 0
        lib.ggml_prec_set_acc(result, lib.GGML_PREC_F32)
        lib.ggml_flash_attn_ext_add_sinks(result, sinks or ffi.NULL)
        return result

    def scan(self, *operands: Handle) -> Handle:
        """Mamba's selective scan: the outputs, and then the last states."""
        return lib.ggml_ssm_scan(self.context, *operands, 1)  # Keep only the last state.

    def graph(self, roots: Iterable[Handle], outputs: Iterable[Handle], *, size: int) -> Handle:
        """The graph of all that roots and outputs need: at most `size` tensors, of any arena."""
        context = self._open(lib.ggml_graph_overhead_custom(size, False))
        graph = lib.ggml_new_graph_custom(context, size, False)
        for root in roots:
            lib.ggml_build_forward_expand(graph, root)
        for output in outputs:
            # The allocator spares an output's memory, but only if its owner is marked too.
            lib.ggml_set_output(output.view_src or output)
            lib.ggml_set_output(output)
            lib.ggml_build_forward_expand(graph, output)
        return graph
