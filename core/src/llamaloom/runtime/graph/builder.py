"""The builder of one ggml graph: its weights, its KV cache tensors and its per-step inputs."""

import math
from array import array
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...errors import PluginError
from ...ggml import buffers
from ...ggml.arena import Arena, Shape
from ...ggml.library import Handle
from ...ggml.types import F32, TensorType
from ...memory.batch import Rectangle

Fill = Callable[[Any], buffers.Data]
"""Makes an input's data from the prepared batch, or whatever else the graph is run for."""


class Term(NamedTuple):
    """A LoRA adapter's term for one weight: b @ a, times the factor and each token's scale."""

    a: nn.Weight
    b: nn.Weight
    factor: float
    adapter: int


class Slice(NamedTuple):
    """Equally spaced runs of a contiguous tensor's values. All numbers count values."""

    source: Handle
    runs: int
    length: int
    stride: int
    offset: int


class GraphBuilder(Arena):
    """A ggml graph under construction, with all that lowering rules may use."""

    def __init__(
        self,
        *,
        stored: Mapping[object, Handle],
        extents: Mapping[Any, Any] | None = None,
        threads: int = 1,
        context_length: int = 0,
        rectangles: tuple[Rectangle, ...] = (),
        on_gpus: bool = False,
        exact_sums: Container[nn.Weight] = (),
        terms: Mapping[nn.Weight, Sequence[Term]] | None = None,
        spatial: bool = False,
        looks_ahead: bool = False,
    ) -> None:
        super().__init__()
        self.extents = extents or {}
        """By attention backend and sliding window. See `AttentionBackend.extent`."""
        self.on_gpus = on_gpus
        self.exact_sums = exact_sums
        """The weights whose products need F32 accumulation forced."""
        self.terms = terms or {}
        """The LoRA terms of the adapters that some token uses."""
        self.spatial, self.looks_ahead = spatial, looks_ahead
        """Whether the batch has image tokens with M-RoPE positions, or non-causal ones."""
        self.threads = threads
        self.context_length = context_length
        self.rectangles = rectangles
        self.shared: dict[object, Handle] = {}
        """Nodes that rules build once and share among all layers."""
        self.ordered: dict[int, Sequence[Handle]] = {}
        """By an operation's serial number, the nodes that `order` was given for it."""
        self.kept: list[Handle] = []
        """Nodes whose memory no later node may take."""
        self.slices: dict[Handle, Slice] = {}
        """The nodes that only copy a slice to make it contiguous. See `uncopied`."""
        self.permuted: dict[Handle, Handle] = {}
        """Likewise, for the copy of a permuted view, that view."""
        self.reads_strides = True
        """Whether such copies are noted. Without, each is made: the plain path."""
        self.first_rows: dict[nn.Weight, int] = {}
        """Matrices whose products are needed only for so many rows. A rule may give more."""
        self._stored = stored
        self._inputs: dict[str, tuple[Handle, Fill]] = {}

    def stored(self, owner: object) -> Handle:
        """A weight's tensor, a layer's KV cache or recurrent state, or a `Stream`'s function."""
        try:
            return self._stored[owner]
        except KeyError:
            raise PluginError(
                f"The forward pass uses a {type(owner).__name__} that is not an attribute of the "
                "model. This is a mistake in the architecture's plugin."
            ) from None

    def order(self, operation: nn.Tensor, *nodes: Handle) -> None:
        """Run these in this order, at the operation's place in the forward pass.

        Other nodes run just before the first that needs them. Backends fuse only neighbours.
        """
        self.ordered[operation.serial] = nodes

    def reshape(self, tensor: Handle, shape: Shape) -> Handle:
        result = super().reshape(tensor, shape)
        if tensor in self.slices:
            self.slices[result] = self.slices[tensor]
        return result

    def uncopied(self, x: Handle, *, dense_axes: int = 0) -> Handle:
        """For a node that takes strides: if x is a slice's copy, a view of the slice instead.

        With `dense_axes`, only if each of the slice's runs is that many of the last axes.
        """
        if (part := self.slices.get(x)) is None:
            return x if dense_axes else self.permuted.get(x, x)
        shape = tuple(x.ne)[::-1]
        for axis in (4 - dense_axes,) if dense_axes else (3, 2, 1):
            if math.prod(shape[axis:]) == part.length:
                outer = [part.stride * math.prod(shape[n + 1 : axis]) for n in range(axis)]
                inner = [math.prod(shape[n + 1 :]) for n in range(axis, 3)]
                return self.view(part.source, shape, (*outer, *inner), offset=part.offset)
        return x

    def step_input(self, name: str, kind: TensorType, shape: Shape, fill: Fill) -> Handle:
        """An input that `fill` computes for each step. Rules that use one name share it."""
        if name not in self._inputs:
            self._inputs[name] = self.input(kind, shape, name=name), fill
        return self._inputs[name][0]

    def constant(self, name: str, values: NDArray[Any]) -> Handle:
        data = np.ascontiguousarray(values, np.float32)
        return self.step_input(name, F32, data.shape, lambda _: data)

    def factors(self, term: Term, rows: int) -> Handle:
        """A LoRA term's (rows, 1) scales. Fewer rows than tokens are the step's outputs."""

        def fill(step: Any) -> buffers.Data:
            scales = step.scales
            wanted = scales if len(scales) == rows else [scales[row] for row in step.outputs]
            return array("f", [each[term.adapter] * term.factor for each in wanted])

        return self.step_input(f"{rows} of {term.adapter}, {term.factor}", F32, (rows, 1), fill)

    def stage_inputs(self, step: object) -> list[buffers.Staged]:
        """Make the inputs' data without writing it, as a device may be using their memory."""
        return [buffers.Staged(tensor, fill(step)) for tensor, fill in self._inputs.values()]

    def fill_inputs(self, step: object) -> None:
        for tensor, fill in self._inputs.values():
            buffers.write(tensor, fill(step))
