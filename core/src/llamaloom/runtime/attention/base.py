"""The base of attention backends: the KV cache's types and layout, and its lowering rules."""

import abc
import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...ggml.arena import Shape
from ...ggml.library import Handle
from ...ggml.types import F8_E4M3, TensorType
from ...memory import PAGE_SIZE, PreparedBatch
from ...nn import Operation, Tensor
from ...nn.attention import attend, write_cache
from ...nn.sparse import select_blocks
from ..graph.builder import Fill, GraphBuilder
from ..graph.lowering import Rule
from .sparse import Selection

BLOCK = 256
"""The KV cache is allocated in whole blocks of this many cells."""
BLOCK_PAGES = BLOCK // PAGE_SIZE
Bytes = NDArray[np.uint8]


@functools.cache
def hadamard(run: int) -> NDArray[np.float32]:
    """The Hadamard matrix that rotates runs of values before a quantized KV cache stores them.

    Its own inverse, it spreads an outlier that would otherwise set its block's scale.
    """
    signs = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (run.bit_length() - 1))
    return np.asarray(signs / run**0.5, np.float32)


def whole_blocks(cells: int) -> int:
    return cells + -cells % BLOCK


def padded(cells: int) -> int:
    """Cells rounded up to whole blocks, and to one of eight sizes for each doubling."""
    return cells + -cells % max(BLOCK, 1 << max(0, (cells - 1).bit_length() - 4))


class Stored(NamedTuple):
    """How the KV cache holds a head's key, or its value."""

    type: TensorType
    size: int
    run: int
    """How many values a quantized type rotates together, a power of two. See `hadamard`."""
    scale: float
    """What the stored values are to be multiplied by."""


def stored(
    layer: nn.Attention, key_type: TensorType, value_type: TensorType, *, latent: bool
) -> list[Stored]:
    """A layer's keys, and then its values unless they are `latent`: the start of its keys."""
    head, value = layer.head_size, layer.value_size
    pairs = zip((key_type, value_type), layer.fp8_scales, strict=True)
    key_scale, value_scale = (scale if kind is F8_E4M3 else 1.0 for kind, scale in pairs)
    if latent:  # No run may cross the end of the value.
        return [Stored(key_type, head, min(head & -head, value & -value), key_scale)]
    return [
        Stored(key_type, head, head & -head, key_scale),
        Stored(value_type, value, value & -value, value_scale),
    ]


class Slices(NamedTuple):
    """Adjacent tokens of a step, in `count` slices that each have a row list of one `length`."""

    count: int  # type: ignore[assignment]
    tokens: int
    """In each slice."""
    length: int


class Extent(NamedTuple):
    """What a step's graph reads of a KV pool, rounded up so that graphs are reused."""

    cells: int
    groups: tuple[Slices, ...] = ()
    """The step's tokens in order, if they read those cells through row lists."""


class Rows(NamedTuple):
    """The layout of a KV cache tensor as a table, in which each page is some whole rows."""

    width: int
    per_page: int
    interleaved: bool = False
    """Whether the pages of a block alternate, row by row."""

    def shape(self, cells: int) -> Shape:
        return cells // PAGE_SIZE * self.per_page, self.width

    def of(self, pages: list[int]) -> NDArray[np.int32]:
        run = BLOCK_PAGES if self.interleaved else 1
        block, within = np.divmod(np.array(pages)[:, None], run)
        rows = (block * self.per_page + np.arange(self.per_page)) * run + within
        return np.asarray(rows, np.int32)


class AttentionBackend(abc.ABC):
    """A KV cache layout, and attention over it. `windowed` selects the sliding window pool."""

    def __init__(
        self, key_type: TensorType, value_type: TensorType, *, windowed: bool = False
    ) -> None:
        self.key_type, self.value_type, self.windowed = key_type, value_type, windowed

    @property
    def rules(self) -> dict[Operation, Rule]:
        return {write_cache: self.remember, attend: self.attend, select_blocks: self.select}

    @property
    def reads_from_start(self) -> bool:
        """Whether a step's cost follows its last page, so that the pool must be kept compact."""
        return False

    def stored(self, layer: nn.Attention) -> list[Stored]:
        return stored(layer, self.key_type, self.value_type, latent=layer.latent)

    def bytes_per_token(self, layer: nn.Attention) -> int:
        return sum(part.type.nbytes((layer.kv_heads, part.size)) for part in self.stored(layer))

    def seen(self, step: PreparedBatch) -> PreparedBatch:
        """The batch with the pages of this backend's pool."""
        return step.windowed if self.windowed else step

    def input(
        self, g: GraphBuilder, name: str, kind: TensorType, shape: Shape, fill: Fill
    ) -> Handle:
        if not self.windowed:
            return g.step_input(name, kind, shape, fill)
        return g.step_input(f"windows' {name}", kind, shape, lambda step: fill(step.windowed))

    @abc.abstractmethod
    def pools(self, layer: nn.Attention, cells: int) -> list[tuple[TensorType, Shape]]:
        """The type and shape of each tensor of a layer's KV cache."""

    def rows(self, layer: nn.Attention) -> list[Rows]:
        """The row layout of each tensor of `pools`, for copying pages with ggml's operations."""
        return [Rows(shape[-1], shape[0]) for _, shape in self.pools(layer, PAGE_SIZE)]

    def by_page(self, layer: nn.Attention, pools: list[Bytes]) -> list[Bytes]:
        """Views of the layer's tensors, whose first two axes are (block, page in the block)."""
        sizes = [kind.nbytes(shape) for kind, shape in self.pools(layer, BLOCK)]
        return [
            pool.reshape(-1, BLOCK_PAGES, size // BLOCK_PAGES)
            for pool, size in zip(pools, sizes, strict=True)
        ]

    def to_rows(self, layer: nn.Attention, pages: list[Bytes]) -> list[Bytes]:
        """Convert pages of each view to what is `stored`, in ggml's types, a row for each cell."""
        return [some.reshape(len(some) * PAGE_SIZE, -1) for some in pages]

    def from_rows(self, layer: nn.Attention, rows: list[Bytes]) -> list[Bytes]:
        """The reverse of `to_rows`, in any shape that has the values in order."""
        return rows

    @abc.abstractmethod
    def extent(self, step: PreparedBatch, window: int, cells: int) -> Extent:
        """What the layers with this sliding window, or with none, read of a pool of `cells`."""

    def largest_extent(self, tokens: int, sequences: int, cells: int) -> Extent:
        """The extent that needs the most memory, for a step of at most so many sequences."""
        return Extent(cells)

    def extent_in(self, g: GraphBuilder, layer: nn.Attention) -> Extent:
        extent: Extent = g.extents[self, layer.window]
        return extent

    @abc.abstractmethod
    def remember(self, g: GraphBuilder, node: Tensor, k: Handle, v: Handle) -> list[Handle]:
        """Write the batch's keys and values to the KV cache. `attend` reads the results."""

    @abc.abstractmethod
    def attend(
        self,
        g: GraphBuilder,
        node: Tensor,
        q: Handle,
        cached: list[Handle],
        among: Selection | None = None,
    ) -> Handle: ...

    @abc.abstractmethod
    def select(
        self, g: GraphBuilder, node: Tensor, q: Handle, cached: list[Handle], weights: Handle = None
    ) -> Selection:
        """Run an indexer."""
