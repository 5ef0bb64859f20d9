"""Paged attention on a backend's own kernels, which read the page table and apply RoPE."""

import copy
from typing import Any

import numpy as np

from ... import nn
from ...ggml.arena import Shape
from ...ggml.library import Handle
from ...ggml.types import I8, I32, TensorType
from ...hookspecs.kernels import Blocks, Heads, PagedAttention, Pages
from ...memory import PAGE_SIZE, PreparedBatch
from ...nn import Operation, Tensor
from ...nn.rope import rotation
from ..graph import lowering
from ..graph.builder import GraphBuilder
from ..graph.lowering import Deferred, Rule, settle, takes_deferred
from ..ops.rope import rotate
from .base import AttentionBackend, Bytes, Extent
from .sparse import Selection

_MIN_EXTENT = 1024


class PagedAttentionBackend(AttentionBackend):
    """The attention backend that wraps a backend plugin's `PagedAttention` kernels."""

    def __init__(self, kernels: PagedAttention, *types: TensorType, windowed: bool = False):
        super().__init__(*types, windowed=windowed)
        self.kernels = kernels

    @property
    def rules(self) -> dict[Operation, Rule]:
        return {**super().rules, rotation: lowering.deferring(lowering.RULES[rotation])}

    def bytes_per_token(self, layer: nn.Attention) -> int:
        extra = self.kernels.extra_bytes(layer, self.key_type, self.value_type)
        return super().bytes_per_token(layer) + extra

    def pools(self, layer: nn.Attention, cells: int) -> list[tuple[TensorType, Shape]]:
        return [(I8, (cells // PAGE_SIZE, PAGE_SIZE * self.bytes_per_token(layer)))]

    def to_rows(self, layer: nn.Attention, pages: list[Bytes]) -> list[Bytes]:
        both = self.kernels.to_rows(layer, self.key_type, self.value_type, pages[0])
        return list(both[:1] if layer.latent else both)

    def from_rows(self, layer: nn.Attention, rows: list[Bytes]) -> list[Bytes]:
        keys, values = (rows[0], rows[0][:, :0]) if layer.latent else rows
        return [self.kernels.from_rows(layer, self.key_type, self.value_type, keys, values)]

    def extent(self, step: PreparedBatch, window: int, cells: int) -> Extent:
        """Room for the cells that the page table lists. Spare room costs no work."""
        listed = PAGE_SIZE * sum([len(member.pages) for member in step.members])
        extent = _MIN_EXTENT
        while extent < listed:
            extent *= 4
        return Extent(extent)

    @takes_deferred
    def remember(self, g: GraphBuilder, node: Tensor, k: Any, v: Any) -> list[Handle]:
        layer = node.subject
        pages = self._pages(g, layer, node.shape[0])
        values = None if layer.latent else settle(v)
        return [self.kernels.remember(g, layer, pages, _heads(g, k), values)]

    @takes_deferred
    def attend(
        self,
        g: GraphBuilder,
        node: Tensor,
        q: Any,
        cached: list[Handle],
        among: Selection | None = None,
    ) -> Handle:
        layer, sinks = node.subject
        pages = self._pages(g, layer, node.shape[0])
        if isinstance(layer, nn.SparseAttention):
            size = (node.inputs[2].subject if among else node.subject[0]).block
            blocks = Blocks(node=among.in_order(g) if among else None, size=size)
            sinks = sinks and g.stored(sinks.weight)
            return self.kernels.attend_among(g, layer, pages, _heads(g, q), blocks, sinks, *cached)
        if g.looks_ahead and not layer.causal_in_images:  # The table says how far each token sees.
            layer = copy.copy(layer)
            layer.causal = False
        return self.kernels.attend(
            g, layer, pages, _heads(g, q), sinks and g.stored(sinks.weight), *cached
        )

    @takes_deferred
    def select(
        self, g: GraphBuilder, node: Tensor, q: Any, cached: list[Handle], weights: Any = None
    ) -> Selection:
        pages = self._pages(g, node.subject, node.shape[0])
        blocks = self.kernels.select(g, node.subject, pages, _heads(g, q), settle(weights), *cached)
        return Selection(blocks, ascending=True)

    def _pages(self, g: GraphBuilder, layer: nn.Attention, tokens: int) -> Pages:
        longest = self.extent_in(g, layer).cells
        size = 3 * tokens + longest // PAGE_SIZE
        return Pages(
            pool=g.stored(layer)[0],
            key_type=self.key_type,
            value_type=self.value_type,
            table=self.input(g, "page table", I32, (size,), lambda step: step.page_table(size)),
            tokens=tokens,
            longest=longest,
        )


def _heads(g: GraphBuilder, x: Any) -> Heads:
    if not (isinstance(x, Deferred) and x.node.op is rotation):
        return Heads(node=settle(x))
    rope, (node, positions) = x.node.subject, x.inputs
    if rope not in g.shared:
        # Rotating the pairs (1, 0) gives the cosines and sines, with every kind of scaling.
        shape = (x.node.shape[0], 1, rope.size)
        ones = np.broadcast_to(np.arange(rope.size) < rope.size // 2, shape)
        units = g.constant(f"{rope.size} units", ones)
        g.shared[rope] = rotate(g, rope, units, positions, interleaved=False)
    return Heads(node=node, rope=rope, rotations=g.shared[rope])
