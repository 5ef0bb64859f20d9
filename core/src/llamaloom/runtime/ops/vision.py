"""Lowers the operations of vision encoders."""

import functools
import math

import numpy as np

from ... import nn
from ...ggml.devices import Device
from ...ggml.library import Handle, ffi
from ...ggml.types import F16, F32, I8, I32
from ...hookspecs.kernels import Heads, PagedAttention, Pages
from ...memory import PAGE_SIZE
from ...nn import Operation, Tensor
from ...nn.vision import pixel_input, take_rows
from ..attention.base import AttentionBackend
from ..attention.masked import PlainAttention
from ..attention.paged import PagedAttentionBackend
from ..graph.builder import GraphBuilder
from ..graph.lowering import Rule

_MAX_RUNS = 32
"""Unfused attention takes its queries in up to this many runs, so that the scores stay small."""
_SCORES_PER_RUN = 1 << 25
_HEAD_GRAIN = 16


def _take(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    rows = g.step_input(f"rows {node.serial}", I32, (node.subject.size,), lambda _: node.subject)
    return g.reshape(g.op("get_rows", x, rows), node.shape)


RULES: dict[Operation, Rule] = {
    pixel_input: lambda g, node: g.step_input("pixels", F32, node.shape, lambda pixels: pixels),
    take_rows: _take,
}


def attention_rule(attention: AttentionBackend, device: Device) -> Rule:
    """The rule for `attend_to_all`: the backend's kernel, flash attention, or two products."""
    own = attention.kernels if isinstance(attention, PagedAttentionBackend) else None

    def rule(g: GraphBuilder, node: Tensor, *qkv: Handle) -> Handle:
        _, heads, size = node.inputs[0].shape
        padded = nn.Attention(heads, heads, size + -size % _HEAD_GRAIN, causal=False)
        padded.scale = size**-0.5
        if isinstance(attention, PlainAttention):
            return _plain(g, node, *qkv)
        if own and own.supports(padded, F16, F16):
            return _paged(own, padded, g, node, *qkv)
        if device.runs(fused := _flash(g, node, *qkv)):
            return g.reshape(fused, node.shape)
        return _plain(g, node, *qkv)

    return rule


def _paged(
    own: PagedAttention, layer: nn.Attention, g: GraphBuilder, node: Tensor, *qkv: Handle
) -> Handle:
    """Attend to a tile as one sequence, in a scratch KV cache that each layer overwrites."""
    tokens, heads, size = node.inputs[0].shape
    count, wide = -(-tokens // PAGE_SIZE), layer.head_size
    if wide > size:  # Zeros change no score.
        spare = tokens, heads, wide - size
        zeros = g.step_input(f"zeros {spare}", F32, spare, lambda _: np.zeros(spare, np.float32))
        qkv = tuple(g.op("concat", one, zeros, 0) for one in qkv)
    q, k, v = (g.reshape(one, (tokens, heads, wide)) for one in qkv)
    shape = count, PAGE_SIZE * PagedAttentionBackend(own, F16, F16).bytes_per_token(layer)
    entries = np.stack(np.broadcast_arrays(np.arange(tokens), tokens, 3 * tokens), axis=1)
    table = np.append(entries, np.arange(count)).astype(np.int32)
    pages = Pages(
        pool=g.step_input(f"pool {shape}", I8, shape, lambda _: np.zeros(shape, np.uint8)),
        key_type=F16,
        value_type=F16,
        table=g.step_input(f"pages of {tokens}", I32, table.shape, lambda _: table),
        tokens=tokens,
        longest=count * PAGE_SIZE,
    )
    written = own.remember(g, layer, pages, Heads(node=k), v)
    mixed = own.attend(g, layer, pages, Heads(node=q), None, written)
    return g.reshape(g.view(mixed, (tokens * heads, size), (wide,)), node.shape)


def _flash(g: GraphBuilder, node: Tensor, q: Handle, k: Handle, v: Handle) -> Handle:
    k, v = (g.op("cast", g.swap_outer(one), F16.id) for one in (k, v))
    scale = node.inputs[0].shape[-1] ** -0.5
    return g.flash_attention(
        g.swap_outer(q), k, v, mask=ffi.NULL, scale=scale, soft_cap=0, sinks=None
    )


def _plain(g: GraphBuilder, node: Tensor, q: Handle, k: Handle, v: Handle) -> Handle:
    shape = tokens, heads, size = node.inputs[0].shape
    q, k = g.reshape(q, shape), g.op("cont", g.swap_outer(k))
    v = g.op("cont", g.op("transpose", g.swap_outer(v)))
    step = max(_SCORES_PER_RUN // (tokens * heads), math.ceil(tokens / _MAX_RUNS))
    runs = []
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        queries = g.view(q, (count, heads, size), offset=first * heads * size)
        scores = g.product_in_f32(k, g.op("cont", g.swap_outer(queries)))
        mixed = g.product_in_f32(v, g.op("soft_max_ext", scores, None, size**-0.5, 0))
        runs.append(g.reshape(g.op("cont", g.swap_outer(mixed)), (count, heads * size)))
    return functools.reduce(lambda a, b: g.op("concat", a, b, 1), runs)
