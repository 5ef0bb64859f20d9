"""Replaces the products by packed weights, in a graph that a client sent, with kernels' nodes."""

import dataclasses
import itertools
import struct
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

from ..ggml import rpc
from ..ggml.buffers import ALIGNMENT
from ..ggml.types import F32, I32, TYPES, TYPES_BY_NAME, TensorType
from ..hookspecs.kernels import Activations, Choices, Matrix, Products
from .tensors import WireTensor, pack_graph, unpack_graph

Scratch = Callable[[int], tuple[int, int]]
"""From a size to a buffer of the server's that has at least that, and its address."""
_CUSTOM_PARAMETERS = struct.Struct("PiP")  # The function, the threads, and the function's data.
_EVERY_THREAD, _COMPUTE_FLAG = -1, 16


class KernelNodes:
    """The nodes that stand for one of a client's: a `kernels.Graph` in the protocol's terms.

    Their results lie in scratch memory, and until `place` their `data` is an offset in it. Kernels'
    parameters stay in `parameters`, since the server may run a graph again at any time.
    """

    def __init__(self, ids: Callable[[], int], parameters: dict[bytes, Any], threads: int) -> None:
        self.threads = threads
        self.tensors: list[WireTensor] = []
        self.size = 0
        """The bytes of scratch memory that they need."""
        self._ids, self._parameters = ids, parameters

    def custom(
        self,
        function: int,
        parameters: Any,
        sources: Sequence[WireTensor | None],
        shape: tuple[int, ...],
        kind: str = "F32",
    ) -> WireTensor:
        address = 0
        if parameters is not None:
            kept = self._parameters.setdefault(bytes(parameters), parameters)
            address = np.frombuffer(kept, np.uint8).ctypes.data
        node = self._node("CUSTOM", TYPES_BY_NAME[kind], shape, sources)
        node.op_params = _CUSTOM_PARAMETERS.pack(function, _EVERY_THREAD, address)
        return node

    def view(self, tensor: WireTensor, shape: tuple[int, ...], *, offset: int = 0) -> WireTensor:
        """A copy, so that any result is a node that can write where the client wants it."""
        kind = TYPES[tensor.type]
        self.tensors.append(part := WireTensor.dense(self._ids(), kind, shape))
        part.buffer, part.data = tensor.buffer, tensor.data + kind.nbytes((offset,))
        return self._node("CONT", kind, shape, [part])

    def leaf(self, kind: TensorType, shape: Sequence[int]) -> WireTensor:
        self.tensors.append(tensor := WireTensor.dense(self._ids(), kind, shape))
        tensor.data = self.size + -self.size % ALIGNMENT
        self.size = tensor.data + kind.nbytes(tuple(shape))
        return tensor

    def dense(self, tensor: WireTensor, kind: TensorType) -> WireTensor:
        """Kernels take only contiguous nodes."""
        if tensor.type == kind.id and tensor.is_dense:
            return tensor
        return self._node("CONT", kind, tensor.ne[::-1], [tensor])

    def take_place_of(self, original: WireTensor, result: WireTensor) -> None:
        if result is self.tensors[-1]:
            self.size = result.data
        own = {"op": result.op, "op_params": result.op_params, "src": result.src}
        self.tensors[self.tensors.index(result)] = dataclasses.replace(original, **own)  # type: ignore[arg-type]

    def place(self, buffer: int, address: int) -> None:
        for tensor in self.tensors:
            if not tensor.buffer:
                tensor.buffer, tensor.data = buffer, address + tensor.data

    @property
    def nodes(self) -> list[int]:
        return [tensor.id for tensor in self.tensors if tensor.op]

    def _node(
        self, op: str, kind: TensorType, shape: Sequence[int], sources: Sequence[WireTensor | None]
    ) -> WireTensor:
        node = self.leaf(kind, shape)
        node.op, node.flags = rpc.operation_number(op), _COMPUTE_FLAG
        node.src = [source.id if source else 0 for source in sources]
        return node


class GraphRewriter:
    """Rewrites one client's graphs. `packed` has the addresses of the weights that are packed."""

    def __init__(
        self,
        products: Products,
        packed: Container[int],
        scratch: Scratch,
        parameters: dict[bytes, Any],
        *,
        threads: int,
    ) -> None:
        self._products, self._packed, self._scratch = products, packed, scratch
        self._parameters, self._threads = parameters, threads
        self._ids = itertools.count(1, 2).__next__  # A client's are aligned addresses, so even.
        self._product_ops = [rpc.operation_number(op) for op in ("MUL_MAT", "MUL_MAT_ID")]

    def rewritten(self, graph: bytes) -> bytes:
        nodes, tensors = unpack_graph(graph)
        weights = {id for id, tensor in tensors.items() if self.is_packed(tensor)}
        replaced: dict[int, KernelNodes] = {}
        for node in map(tensors.__getitem__, nodes):
            is_product = node.op in self._product_ops
            if not weights.isdisjoint((node.view_src, *node.src[1 if is_product else 0 :])):
                raise OSError("its graph uses a packed weight for other than a product")
            if node.src[0] in weights and all(node.ne) and node.flags & _COMPUTE_FLAG:
                sources = [tensors[id] for id in node.src if id]
                replaced[node.id] = self._product(node, *sources)
        if not replaced:
            return graph
        # One product has ended before the next begins, so they share the memory.
        memory = self._scratch(max(g.size for g in replaced.values()))
        for g in replaced.values():
            g.place(*memory)
            tensors |= {tensor.id: tensor for tensor in g.tensors}
        order = [new for id in nodes for new in (replaced[id].nodes if id in replaced else [id])]
        return pack_graph(order, tensors.values())

    def unpacking(self, weight: WireTensor, count: int) -> tuple[bytes, WireTensor, WireTensor]:
        """A graph that gives rows as the file had them, its input of row numbers and its result."""
        g = KernelNodes(self._ids, self._parameters, self._threads)
        numbers = g.leaf(I32, (count,))
        rows = self._products.get_rows(g, _matrix(weight, weight.rows), numbers, count)
        g.place(*self._scratch(g.size))
        return pack_graph(g.nodes, [weight, *g.tensors]), numbers, rows

    def is_packed(self, tensor: WireTensor) -> bool:
        return bool(tensor.flags & rpc.PACKABLE) and tensor.data in self._packed

    def _product(
        self, node: WireTensor, weight: WireTensor, x: WireTensor, chosen: WireTensor | None = None
    ) -> KernelNodes:
        g = KernelNodes(self._ids, self._parameters, self._threads)
        inputs = Activations(node=g.dense(x, F32), rows=x.rows)
        choices = Choices(node=g.dense(chosen, I32), count=node.rows) if chosen else None
        matrices = [_matrix(weight, weight.ne[1])]
        [result] = self._products.project(g, inputs, matrices, choices=choices)
        g.take_place_of(node, result)
        return g


def _matrix(weight: WireTensor, rows: int) -> Matrix:
    return Matrix(node=weight, type=TYPES[weight.type], rows=rows, columns=weight.ne[0])
