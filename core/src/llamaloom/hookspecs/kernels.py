"""The contract for a backend's own kernels: matrix products and paged attention.

Kernels are C functions that run as ggml's custom nodes, on ggml's threads. These classes put them
into a graph when it is built, and run nothing for each token. Each loaded model has its own
instances. Shapes are in numpy's order, and all nodes are contiguous.
"""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..ggml.types import TensorType

__all__ = [
    "Activations",
    "Blocks",
    "Bytes",
    "Choices",
    "Graph",
    "Heads",
    "Matrix",
    "Node",
    "PagedAttention",
    "Pages",
    "Products",
    "Recoder",
    "States",
    "TensorType",
]

Bytes = NDArray[np.uint8]
Node = Any
"""A tensor of the graph. It is opaque in Python, and a `ggml_tensor` to a kernel."""
Recoder = Callable[[Bytes, TensorType, TensorType, NDArray[np.float32] | None], Bytes | None]
"""From flat bytes, their type, another type and the importance of each column, if that is known,
to the bytes that ggml would give, or None to decline.

Threads call it together. Values that are to be quantized are finite.
"""


class Graph(Protocol):
    """The graph under construction, to which kernels add their nodes."""

    threads: int
    """How many threads will run it."""

    def custom(
        self,
        function: int,
        parameters: Any,
        sources: Sequence[Node | None],
        shape: tuple[int, ...],
        kind: str = "F32",
    ) -> Node:
        """The result of the `ggml_custom_op_t` at an address, which every thread calls.

        `parameters` is a buffer or None. The graph keeps it, and the function gets its address.
        There are at most 9 sources. `kind` is the name of the result's ggml type.
        """

    def view(self, tensor: Node, shape: tuple[int, ...], *, offset: int = 0) -> Node:
        """The values that start at `offset`, in a shape."""


@dataclass(frozen=True, kw_only=True)
class Matrix:
    """Packed weights: one matrix, or one for each expert."""

    node: Node
    type: TensorType
    rows: int
    """Of a single matrix, they may be only those of its first panels."""
    columns: int
    bias: Node | None = None
    """F32, to add to each row of the product. Experts have none."""
    bias_by_row: bool = False
    """Whether the bias has a row for each row of the product, as it does with LoRA adapters."""


@dataclass(frozen=True, kw_only=True)
class Activations:
    """The F32 input of a product."""

    node: Node
    rows: int
    norm: Node | None = None
    """If given, each row is first RMS-normalized and multiplied by this weight."""
    epsilon: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Choices:
    """The router's choices: (tokens, used) I32 expert indices. The product has a row for each.

    The input has a row for each token, or one for each choice.
    """

    node: Node
    count: int


@dataclass(frozen=True, kw_only=True)
class States:
    """A recurrent layer's states, with the rows of them that a step reads and writes."""

    pool: Node
    """(rows, state_size) F32, each row in the layer's `state_shape`."""
    table: Node
    """(tokens, 2) I32. For each token: the row that its sequence starts from if it is the first,
    and the row that gets the state after it. Each is -1 if there is none."""
    tokens: int


class Products(abc.ABC):
    """A backend's matmul kernels, over weights that are packed in its own layout."""

    name: str
    """For users: which kernels these are."""
    panel: int
    """The rows that are packed together. Packing keeps their size, and pads the last panel."""

    @abc.abstractmethod
    def packs(self, kind: TensorType) -> bool:
        """Whether it has kernels for a type. ggml multiplies by the others."""

    def expanded(self, kind: TensorType) -> TensorType | None:
        """A layout of the same values that is larger and quicker, and gives the same bits.

        ggml need not know it. `pack` takes it with rows of `kind`, and `get_rows` does not take it.
        """
        return None

    @abc.abstractmethod
    def pack(self, kind: TensorType, rows: NDArray[np.uint8], into: NDArray[np.uint8]) -> None:
        """Lay out (rows, bytes) that start a panel, over zeros. Several threads call it at once."""

    @abc.abstractmethod
    def get_rows(self, g: Graph, matrix: Matrix, numbers: Node, count: int) -> Node:
        """Rows as the file had them, in the matrix's type. So a tied embedding is stored once."""

    @abc.abstractmethod
    def project(
        self,
        g: Graph,
        x: Activations,
        matrices: Sequence[Matrix],
        *,
        residual: Node | None = None,
        choices: Choices | None = None,
    ) -> list[Node]:
        """x @ matrix.T + bias for each matrix. A residual comes with one, and no choices."""

    @abc.abstractmethod
    def scaled(
        self, g: Graph, x: Activations, matrix: Matrix, factors: Node, *, residual: Node | None
    ) -> Node:
        """Each row of x @ matrix.T times its F32 factor, plus any residual. There is no bias."""

    def blend(self, g: Graph, each: Node, shares: Node, shape: tuple[int, ...]) -> Node | None:
        """The sums of experts' (tokens, used, width) results times their (tokens, used) shares.

        `shape` is (tokens, width). None leaves it to ggml.
        """
        return None

    def gelu(self, g: Graph, x: Activations, matrix: Matrix) -> Node | None:
        """The exact GELU of a projection, or None to have it made from `project`."""
        return None

    def gate(
        self, g: Graph, x: Activations, gate: Matrix, up: Matrix, *, choices: Choices | None = None
    ) -> Node | None:
        """silu of one projection times the other, or None to have it made from `project`."""
        return None

    # These three give a recurrent layer's result and write its states. None leaves that to ggml.

    def convolve(
        self, g: Graph, layer: nn.Convolution, states: States, inputs: Sequence[Node | None]
    ) -> Node | None:
        """`inputs` are x, the weight and the bias or None. It applies `layer.activation` too."""
        return None

    def delta_rule(
        self, g: Graph, layer: nn.DeltaRule, states: States, inputs: Sequence[Node]
    ) -> Node | None:
        """`inputs` are the layer's q, k, v, decay and rate."""
        return None

    def scan(self, g: Graph, layer: nn.Scan, states: States, inputs: Sequence[Node]) -> Node | None:
        """`inputs` are the layer's x, softplus(step), one rate for each head, b and c."""
        return None


@dataclass(frozen=True, kw_only=True)
class Heads:
    """(tokens, heads, head_size) F32 queries or keys, with any rotation still to be applied."""

    node: Node
    rope: nn.Rope | None = None
    rotations: Node | None = None
    """(tokens, rope.size): each pair's cosine, then each pair's sine."""


@dataclass(frozen=True, kw_only=True)
class Pages:
    """A layer's paged KV cache, with the step's page table."""

    pool: Node
    """(pages, bytes), zeros at first. A page has 16 tokens' keys and values, in any layout."""
    key_type: TensorType
    value_type: TensorType
    table: Node
    """I32. For each token: its position, how many positions it sees unless the layer is causal,
    and the index in this table at which its sequence's page numbers start. Then those lists."""
    tokens: int
    longest: int
    """No sequence is longer while this graph is in use."""


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """The blocks that each token has selected, by their numbers in its sequence."""

    node: Node | None
    """I32 (tokens, 1 or KV heads, width), ascending. A row may end in repeats, or in blocks that
    are yet to come. None selects all, which only `nn.CompressedAttention` does."""
    size: int
    """The tokens in a block."""


class PagedAttention(abc.ABC):
    """A backend's paged attention kernels, which read the page table.

    Quantized keys and values are stored after an orthonormal Walsh-Hadamard transform in
    Sylvester's order, over runs of the largest power of two that divides the head size. Queries get
    the keys' transform, and results the values' again.
    """

    name: str
    latent = False
    """Whether it is asked about latent layers, whose values are the start of their keys.

    Their pages hold only keys, and the transform's runs divide the value size too. `remember`
    gets None for their values, which as rows have no bytes.
    """
    sparse = False
    """Whether it is asked about indexers and sparse layers, and has `select` and `attend_among`."""
    chunked = False
    """Whether it is asked about `chunked` layers, whose window does not slide."""

    @abc.abstractmethod
    def supports(self, layer: nn.Attention, key_type: TensorType, value_type: TensorType) -> bool:
        """Whether it can run a layer. A model uses it only if it supports every layer."""

    def extra_bytes(self, layer: nn.Attention, key_type: TensorType, value_type: TensorType) -> int:
        """The bytes that a token takes in a page, beyond those of its keys and values in ggml."""
        return 0

    @abc.abstractmethod
    def to_rows(
        self, layer: nn.Attention, key_type: TensorType, value_type: TensorType, pages: Bytes
    ) -> tuple[Bytes, Bytes]:
        """From (pages, bytes) to the keys and the values as ggml's rows, one for each token."""

    @abc.abstractmethod
    def from_rows(
        self,
        layer: nn.Attention,
        key_type: TensorType,
        value_type: TensorType,
        keys: Bytes,
        values: Bytes,
    ) -> Bytes:
        """The reverse of `to_rows`."""

    @abc.abstractmethod
    def remember(self, g: Graph, layer: nn.Attention, pages: Pages, k: Heads, v: Node) -> Node:
        """A node that writes the step's keys and values to the KV cache."""

    @abc.abstractmethod
    def attend(
        self, g: Graph, layer: nn.Attention, pages: Pages, q: Heads, sinks: Node | None, after: Node
    ) -> Node:
        """(tokens, heads * value_size). `after` is what `remember` gave: make it a source."""

    def select(
        self, g: Graph, layer: nn.Indexer, pages: Pages, q: Heads, weights: Node | None, after: Node
    ) -> Node:
        """An indexer's selection, as `Blocks.node` describes it."""
        raise NotImplementedError

    def attend_among(
        self,
        g: Graph,
        layer: nn.SparseAttention,
        pages: Pages,
        q: Heads,
        among: Blocks,
        sinks: Node | None,
        after: Node,
    ) -> Node:
        """As `attend`, for a sparse layer."""
        raise NotImplementedError
