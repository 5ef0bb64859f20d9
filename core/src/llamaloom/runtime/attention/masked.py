"""Attention on ggml's kernels over the start of the KV cache, with the page table as a mask."""

import abc
import math

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...ggml.arena import Shape
from ...ggml.buffers import Data
from ...ggml.library import Handle
from ...ggml.types import F16, F32, I32, I64, TensorType
from ...memory import PAGE_SIZE, PreparedBatch
from ...nn import Tensor
from ...nn.rope import rotation
from ..graph.builder import GraphBuilder
from . import sparse
from .base import (
    BLOCK,
    BLOCK_PAGES,
    AttentionBackend,
    Bytes,
    Extent,
    Rows,
    Stored,
    hadamard,
    padded,
    whole_blocks,
)
from .masks import HIDDEN, MaskRule, mask_by_page
from .sparse import Selection

_OVERFLOW_SCALE = 2.0**113
"""Takes a value of 32,768 or more past the largest F32."""


def _hadamard_rotate(g: GraphBuilder, x: Handle, part: Stored, shape: Shape) -> Handle:
    """Apply the Hadamard rotation to (tokens, heads, size), if the KV cache is quantized."""
    if part.type.block == 1:
        return x
    matrix = g.constant(f"hadamard {part.run}", hadamard(part.run))
    runs = g.reshape(x, (math.prod(shape) // part.run, part.run))
    return g.reshape(g.hadamard_product(matrix, runs), shape)


def _encode(g: GraphBuilder, x: Handle, part: Stored, shape: Shape) -> Handle:
    """Keys or values as the KV cache is to round them."""
    return _hadamard_rotate(g, _scaled(g, x, 1 / part.scale, shape), part, shape)


def _decode(g: GraphBuilder, x: Handle, part: Stored, shape: Shape) -> Handle:
    """Undo `_encode`: on the result for values, and on the queries for keys."""
    return _hadamard_rotate(g, _scaled(g, x, part.scale, shape), part, shape)


def _scaled(g: GraphBuilder, x: Handle, factor: float, shape: Shape) -> Handle:
    return x if factor == 1 else g.op("scale", g.reshape(x, shape), factor)


class MaskedAttention(AttentionBackend):
    """The base of ggml's attention paths. Keys are (cells, heads, size), then come any values."""

    @property
    def reads_from_start(self) -> bool:
        return True

    def pools(self, layer: nn.Attention, cells: int) -> list[tuple[TensorType, Shape]]:
        return [(part.type, (cells, layer.kv_heads * part.size)) for part in self.stored(layer)]

    def extent(self, step: PreparedBatch, window: int, cells: int) -> Extent:
        """The used start of the KV cache, all of which the graph reads."""
        if len(step.members) == 1:
            return Extent(whole_blocks(step.reach()))
        return Extent(min(padded(step.reach()), cells))  # Many soon fill a block.

    def remember(self, g: GraphBuilder, node: Tensor, k: Handle, v: Handle) -> list[Handle]:
        layer = node.subject
        pools, parts = g.stored(layer), self.stored(layer)
        k = _encode(g, k, parts[0], node.inputs[0].shape)
        keys = self._store_rows(g, node.inputs[0], pools[0], k)
        if layer.latent:
            return [keys]
        v = _encode(g, v, parts[1], node.inputs[1].shape)
        return [keys, self._store_values(g, node, pools[1], v)]

    def select(
        self, g: GraphBuilder, node: Tensor, q: Handle, cached: list[Handle], weights: Handle = None
    ) -> Selection:
        indexer = node.subject
        q = _decode(g, q, self.stored(indexer)[0], node.inputs[0].shape)
        keys, cells = self._keys(g, indexer, cached[0]), self.extent_in(g, indexer).cells
        return sparse.select(g, node, q, keys, weights, cells=cells)

    @abc.abstractmethod
    def _store_values(self, g: GraphBuilder, node: Tensor, pool: Handle, v: Handle) -> Handle: ...

    def _store_rows(self, g: GraphBuilder, node: Tensor, pool: Handle, rows: Handle) -> Handle:
        tokens, heads, size = node.shape
        cells = self.input(g, "cells", I64, (tokens,), PreparedBatch.cells)
        # CUDA and Vulkan fuse a rotation with this write only if there is a view between them.
        flatten = g.view if node.op is rotation and g.is_dense(rows) else g.reshape
        return g.op("set_rows", pool, g.uncopied(flatten(rows, (tokens, heads * size))), cells)

    def _queries(self, g: GraphBuilder, node: Tensor, q: Handle) -> Handle:
        return _decode(g, q, self.stored(node.subject[0])[0], node.inputs[0].shape)

    def _result(self, g: GraphBuilder, node: Tensor, mixed: Handle) -> Handle:
        layer, _ = node.subject
        shape = node.shape[0], layer.heads, layer.value_size
        return g.reshape(_decode(g, mixed, self.stored(layer)[-1], shape), node.shape)

    def _keys(self, g: GraphBuilder, layer: nn.Attention, pool: Handle) -> Handle:
        return self._by_head(g, layer, pool, layer.head_size, layer.head_size)

    def _by_head(
        self, g: GraphBuilder, layer: nn.Attention, pool: Handle, size: int, stride: int
    ) -> Handle:
        """(heads, cells, size): the start of each head, which has `stride` values in the pool."""
        cells, heads = self.extent_in(g, layer).cells, layer.kv_heads
        if isinstance(layer, nn.CompressedAttention):  # Every query reads both heads.
            cells, heads = cells * heads, 1
        return g.swap_outer(g.view(pool, (cells, heads, size), (heads * stride, stride)))

    def _mask(self, g: GraphBuilder, layer: nn.Attention, tokens: int) -> Handle:
        cells, rule = self.extent_in(g, layer).cells, MaskRule.of(layer)
        plain_decode = tokens == 1 and not (rule.window or rule.sees or rule.sloped)

        def fill(step: PreparedBatch) -> Data:
            pages = step.members[0].pages
            if plain_decode and pages == list(range(len(pages))):
                seen = step.positions[0] + 1
                return bytes(2 * seen) + HIDDEN.tobytes() * (cells - seen)
            return mask_by_page(step, rule, step.members, cells)

        return self.input(g, f"mask {cells} {tuple(rule)}", F16, (tokens, cells), fill)


class FlashAttention(MaskedAttention):
    """Flash attention, on ggml's fused kernel. Values are laid out like keys."""

    def attend(
        self,
        g: GraphBuilder,
        node: Tensor,
        q: Handle,
        cached: list[Handle],
        among: Selection | None = None,
    ) -> Handle:
        layer, _ = node.subject
        q, k = self._queries(g, node, q), self._keys(g, layer, cached[0])
        v = self._by_head(g, layer, cached[-1], layer.value_size, self.stored(layer)[-1].size)
        if not isinstance(layer, nn.SparseAttention):
            return self._result(g, node, self._mix(g, node, q, k, v))
        mask = sparse.mask(g, node, among, cells=self.extent_in(g, layer).cells)
        if (each := mask.ne[3]) == 1:
            return self._result(g, node, self._flash(g, node, q, k, v, mask=mask))
        # Only slices can have masks of their own, so each KV head becomes one.
        tokens, group = node.shape[0], layer.heads // each
        q = g.op("permute", g.reshape(q, (tokens, each, group, layer.head_size)), 0, 1, 3, 2)
        k, v = (g.op("permute", x, 0, 1, 3, 2) for x in (k, v))
        mixed = g.reshape(
            self._flash(g, node, q, k, v, mask=mask), (each, tokens, group * layer.value_size)
        )
        return self._result(g, node, g.op("cont", g.swap_outer(mixed)))

    def _mix(self, g: GraphBuilder, node: Tensor, q: Handle, k: Handle, v: Handle) -> Handle:
        return self._flash(g, node, q, k, v, mask=self._mask(g, node.subject[0], node.shape[0]))

    def _flash(
        self, g: GraphBuilder, node: Tensor, *qkv: Handle, mask: Handle, lists: Handle = None
    ) -> Handle:
        (layer, sinks), (q, k, v) = node.subject, qkv
        return g.flash_attention(
            g.swap_outer(q),
            k,
            v,
            mask=mask,
            lists=lists,
            scale=layer.scale,
            soft_cap=layer.soft_cap,
            sinks=sinks and g.stored(sinks.weight),
            alibi=layer.alibi,
        )

    def _store_values(self, g: GraphBuilder, node: Tensor, pool: Handle, v: Handle) -> Handle:
        return self._store_rows(g, node.inputs[1], pool, v)


class ClampedFlashAttention(FlashAttention):
    """Flash attention on a kernel that clamps its result, and so turns a NaN into -65504.

    One request's NaN reaches all that share the KV cache, and must be seen to be contained. So the
    result is scaled up until such a value overflows, and down again, which leaves others exact.
    """

    def _result(self, g: GraphBuilder, node: Tensor, mixed: Handle) -> Handle:
        overflowed = g.op("scale", mixed, _OVERFLOW_SCALE)
        return super()._result(g, node, g.op("scale", overflowed, 1 / _OVERFLOW_SCALE))


class PlainAttention(MaskedAttention):
    """Unfused attention, as two matrix products. Values are (blocks, heads, size, BLOCK).

    The second product needs the cells innermost. Transposing block by block, and not the whole
    pool, leaves the memory of unused blocks untouched. A latent layer has only keys, and its values
    are transposed out of them in each step.
    """

    def rows(self, layer: nn.Attention) -> list[Rows]:
        keys, *values = super().rows(layer)
        return [keys, *(Rows(PAGE_SIZE, rows.width, interleaved=True) for rows in values)]

    def by_page(self, layer: nn.Attention, pools: list[Bytes]) -> list[Bytes]:
        if layer.latent:
            return super().by_page(layer, pools)
        keys, values = super().by_page(layer, pools)
        shape = len(values), -1, BLOCK_PAGES, PAGE_SIZE, self.value_type.block_bytes
        return [keys, values.reshape(shape).transpose(0, 2, 3, 1, 4)]

    def attend(
        self,
        g: GraphBuilder,
        node: Tensor,
        q: Handle,
        cached: list[Handle],
        among: Selection | None = None,
    ) -> Handle:
        layer, sinks = node.subject
        tokens, cells = node.shape[0], self.extent_in(g, layer).cells
        heads, size = layer.heads, layer.value_size
        keys = self._keys(g, layer, cached[0])
        scores = g.product_in_f32(keys, g.swap_outer(self._queries(g, node, q)))
        scale = layer.scale
        if layer.soft_cap:
            scores = g.op("tanh", g.op("scale", scores, scale / layer.soft_cap))
            scale = layer.soft_cap
        if layer.bias:
            bias = self._bias(g, layer.bias, tokens, cells)
            scores = g.op("add", g.op("scale", scores, scale), bias)
            scale = 1
        if isinstance(layer, nn.SparseAttention):
            mask = sparse.mask(g, node, among, cells=cells)
            scores = g.reshape(scores, (mask.ne[3], heads // mask.ne[3], tokens, mask.ne[0]))
        else:
            mask = self._mask(g, layer, tokens)
        sinks = sinks and g.stored(sinks.weight)
        weights = g.softmax(scores, mask, scale=scale, sinks=sinks, alibi=layer.alibi)
        if mask.ne[3] > 1:
            weights = g.reshape(weights, (heads, tokens, cells))
        if layer.latent:
            mixed = g.product_in_f32(self._latent_values(g, layer, cached[0]), weights)
            return self._result(g, node, g.swap_outer(mixed))

        blocks = cells // BLOCK
        values = g.view(cached[1], (blocks, layer.kv_heads, size, BLOCK))
        weights = g.view(weights, (blocks, heads, tokens, BLOCK), (BLOCK, tokens * cells, cells))
        mixed = g.product_in_f32(values, weights)
        if blocks > 1:  # Sums over the blocks.
            mixed = g.op("repeat_back", mixed, g.tensor(F32, (heads, tokens, size)))
        return self._result(g, node, g.swap_outer(mixed))

    def _latent_values(self, g: GraphBuilder, layer: nn.Attention, pool: Handle) -> Handle:
        """(heads, size, cells)."""
        if self.key_type.block > 1:  # Quantized blocks cannot be transposed.
            shape = self.extent_in(g, layer).cells, layer.kv_heads * layer.head_size
            pool = g.op("cast", g.view(pool, shape), F32.id)
        values = self._by_head(g, layer, pool, layer.value_size, layer.head_size)
        return g.op("cont", g.op("transpose", values))

    def _bias(self, g: GraphBuilder, bias: nn.RelativeBias, tokens: int, cells: int) -> Handle:
        if (self, bias) not in g.shared:
            buckets = self.input(
                g,
                f"buckets {id(bias)}",
                I32,
                (tokens * cells,),
                lambda s: bias.buckets(s.ahead(cells)),
            )
            by_head = g.op("transpose", g.op("get_rows", g.stored(bias.weight), buckets))
            g.shared[self, bias] = g.reshape(by_head, (bias.weight.shape[1], tokens, cells))
        return g.shared[self, bias]

    def _store_values(self, g: GraphBuilder, node: Tensor, pool: Handle, v: Handle) -> Handle:
        tokens, heads, size = node.inputs[1].shape
        width = heads * size
        across = np.arange(width) * BLOCK

        def fill(step: PreparedBatch) -> NDArray[np.int64]:
            block, within = np.divmod(np.asarray(step.cells()), BLOCK)
            places: NDArray[np.int64] = (block * (width * BLOCK) + within)[:, None] + across
            return places

        places = self.input(g, f"places of {width} values", I64, (tokens * width,), fill)
        singles = g.view(pool, (self.extent_in(g, node.subject).cells * width, 1))
        return g.op("set_rows", singles, g.reshape(v, (tokens * width, 1)), places)
