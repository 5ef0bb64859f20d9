"""Attention on ggml's kernels, which know no pages, so the page table becomes a mask."""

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
from .base import BLOCK, BLOCK_PAGES, AttentionBackend, Bytes, Rows, hadamard, whole_blocks

_F16_MINUS_INFINITY = np.uint16(0xFC00)
_F16_MAX = 65504


def _hadamard_rotate(g: GraphBuilder, x: Handle, kind: TensorType, shape: Shape) -> Handle:
    """Apply the Hadamard rotation to (tokens, heads, size), if the KV cache is quantized."""
    if kind.block == 1:
        return x
    values = hadamard(shape[-1])
    matrix = g.constant(f"hadamard {len(values)}", values)
    runs = g.reshape(x, (math.prod(shape) // len(values), len(values)))
    return g.reshape(g.product_in_f32(matrix, runs), shape)


class MaskedAttention(AttentionBackend):
    """The base of ggml's two attention paths. Keys are (cells, heads, size), then come values."""

    def pools(self, layer: nn.Attention, cells: int) -> list[tuple[TensorType, Shape]]:
        return [
            (self.key_type, (cells, layer.kv_heads * layer.head_size)),
            (self.value_type, (cells, layer.kv_heads * layer.value_size)),
        ]

    def extent(self, step: PreparedBatch) -> int:
        """The used start of the KV cache, all of which the graph reads."""
        return whole_blocks(step.reach())

    def remember(self, g: GraphBuilder, node: Tensor, k: Handle, v: Handle) -> list[Handle]:
        keys, values = g.stored(node.subject)
        k = _hadamard_rotate(g, k, self.key_type, node.inputs[0].shape)
        v = _hadamard_rotate(g, v, self.value_type, node.inputs[1].shape)
        return [
            self._store_rows(g, node.inputs[0], keys, k),
            self._store_values(g, node.inputs[1], values, v),
        ]

    @abc.abstractmethod
    def _store_values(self, g: GraphBuilder, node: Tensor, pool: Handle, v: Handle) -> Handle: ...

    def _store_rows(self, g: GraphBuilder, node: Tensor, pool: Handle, rows: Handle) -> Handle:
        tokens, heads, size = node.shape
        cells = self.input(g, "cells", I64, (tokens,), PreparedBatch.cells)
        # CUDA and Vulkan fuse a rotation with this write only if there is a view between them.
        flatten = g.view if node.op is rotation and g.is_dense(rows) else g.reshape
        return g.op("set_rows", pool, flatten(rows, (tokens, heads * size)), cells)

    def _queries(self, g: GraphBuilder, node: Tensor, q: Handle) -> Handle:
        return g.swap_outer(_hadamard_rotate(g, q, self.key_type, node.inputs[0].shape))

    def _by_head(self, g: GraphBuilder, layer: nn.Attention, pool: Handle, size: int) -> Handle:
        return g.swap_outer(g.view(pool, (g.extents[self], layer.kv_heads, size)))

    def _mask(self, g: GraphBuilder, layer: nn.Attention, tokens: int) -> Handle:
        cells, causal, window = g.extents[self], layer.causal, layer.window
        sees, sloped = layer.sees, bool(layer.alibi)

        def fill(step: PreparedBatch) -> Data:
            pages = step.members[0].pages
            if tokens == 1 and not (window or sees or sloped) and pages == list(range(len(pages))):
                seen = step.positions[0] + 1  # The fast path of a plain decode step.
                return bytes(2 * seen) + _F16_MINUS_INFINITY.tobytes() * (cells - seen)
            visible = step.visibility(cells, causal=causal, window=window, sees=sees)
            if sloped:  # ggml multiplies the mask by each head's slope.
                distances = np.abs(step.ahead(cells)).clip(max=_F16_MAX)
                return np.where(visible, -distances, -np.inf).astype(np.float16)
            return ~visible * _F16_MINUS_INFINITY

        return self.input(g, f"mask {causal, window, sees, sloped}", F16, (tokens, cells), fill)


class FlashAttention(MaskedAttention):
    """Flash attention, on ggml's fused kernel. Values are laid out like keys."""

    def attend(self, g: GraphBuilder, node: Tensor, q: Handle, cached: list[Handle]) -> Handle:
        layer, sinks = node.subject
        mixed = g.flash_attention(
            self._queries(g, node, q),
            self._by_head(g, layer, cached[0], layer.head_size),
            self._by_head(g, layer, cached[1], layer.value_size),
            mask=self._mask(g, layer, node.shape[0]),
            scale=layer.scale,
            soft_cap=layer.soft_cap,
            sinks=sinks and g.stored(sinks.weight),
            alibi=layer.alibi,
        )
        shape = node.shape[0], layer.heads, layer.value_size
        return g.reshape(_hadamard_rotate(g, mixed, self.value_type, shape), node.shape)

    def _store_values(self, g: GraphBuilder, node: Tensor, pool: Handle, v: Handle) -> Handle:
        return self._store_rows(g, node, pool, v)


class PlainAttention(MaskedAttention):
    """Unfused attention, as two matrix products. Values are (blocks, heads, size, BLOCK).

    The second product needs the cells innermost. Transposing block by block, and not the whole
    pool, leaves the memory of unused blocks untouched.
    """

    def rows(self, layer: nn.Attention) -> list[Rows]:
        keys, values = super().rows(layer)
        return [keys, Rows(PAGE_SIZE, values.width, interleaved=True)]

    def by_page(self, layer: nn.Attention, pools: list[Bytes]) -> list[Bytes]:
        keys, values = super().by_page(layer, pools)
        shape = len(values), -1, BLOCK_PAGES, PAGE_SIZE, self.value_type.block_bytes
        return [keys, values.reshape(shape).transpose(0, 2, 3, 1, 4)]

    def attend(self, g: GraphBuilder, node: Tensor, q: Handle, cached: list[Handle]) -> Handle:
        layer, sinks = node.subject
        tokens, cells, heads, size = node.shape[0], g.extents[self], layer.heads, layer.value_size
        keys = self._by_head(g, layer, cached[0], layer.head_size)
        scores = g.product_in_f32(keys, self._queries(g, node, q))
        scale = layer.scale
        if layer.soft_cap:
            scores = g.op("tanh", g.op("scale", scores, scale / layer.soft_cap))
            scale = layer.soft_cap
        if layer.bias:
            scores = g.op("add", g.op("scale", scores, scale), self._bias(g, layer.bias, tokens))
            scale = 1
        mask, sinks = self._mask(g, layer, tokens), sinks and g.stored(sinks.weight)
        weights = g.softmax(scores, mask, scale=scale, sinks=sinks, alibi=layer.alibi)

        blocks = cells // BLOCK
        values = g.view(cached[1], (blocks, layer.kv_heads, size, BLOCK))
        weights = g.view(weights, (blocks, heads, tokens, BLOCK), (BLOCK, tokens * cells, cells))
        mixed = g.product_in_f32(values, weights)
        if blocks > 1:  # Sums over the blocks.
            mixed = g.op("repeat_back", mixed, g.tensor(F32, (heads, tokens, size)))
        return g.reshape(g.swap_outer(mixed), node.shape)

    def _bias(self, g: GraphBuilder, bias: nn.RelativeBias, tokens: int) -> Handle:
        if (self, bias) not in g.shared:
            cells = g.extents[self]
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
        tokens, heads, size = node.shape
        width = heads * size
        across = np.arange(width) * BLOCK

        def fill(step: PreparedBatch) -> NDArray[np.int64]:
            block, within = np.divmod(np.asarray(step.cells()), BLOCK)
            places: NDArray[np.int64] = (block * (width * BLOCK) + within)[:, None] + across
            return places

        places = self.input(g, f"places of {width} values", I64, (tokens * width,), fill)
        singles = g.view(pool, (g.extents[self] * width, 1))
        return g.op("set_rows", singles, g.reshape(v, (tokens * width, 1)), places)
