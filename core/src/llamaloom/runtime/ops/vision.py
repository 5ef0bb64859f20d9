"""Lowers the operations of vision encoders."""

import functools
import itertools
import math

import numpy as np

from ... import nn
from ...ggml.arena import Shape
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
    plain = isinstance(attention, PlainAttention)

    def rule(g: GraphBuilder, node: Tensor, *qkv: Handle) -> Handle:
        _, heads, size = node.inputs[0].shape
        padded = nn.Attention(heads, heads, size + -size % _HEAD_GRAIN, causal=False)
        padded.scale = size**-0.5
        if own and own.supports(padded, F16, F16):
            return _paged(own, padded, g, node, *qkv)
        whole, parts, first = [g.reshape(one, node.inputs[0].shape) for one in qkv], [], 0
        for length, equals in itertools.groupby(node.subject):  # Windows of one length are a batch.
            count = len(list(equals))
            shape = count, length, heads, size
            batch = [g.view(one, shape, offset=first * heads * size) for one in whole]
            if plain or not device.runs(mixed := _flash(g, shape, *batch)):
                mixed = _plain(g, shape, *batch)
            parts.append(g.reshape(mixed, (count * length, heads * size)))
            first += count * length
        return functools.reduce(lambda a, b: g.op("concat", a, b, 1), parts)

    return rule


def _paged(
    own: PagedAttention, layer: nn.Attention, g: GraphBuilder, node: Tensor, *qkv: Handle
) -> Handle:
    """Attend to each window as a sequence, in a scratch KV cache that each layer overwrites."""
    tokens, heads, size = node.inputs[0].shape
    lengths, wide = np.array(node.subject), layer.head_size
    counts = -(-lengths // PAGE_SIZE)
    if wide > size:  # Zeros change no score.
        spare = tokens, heads, wide - size
        zeros = g.step_input(f"zeros {spare}", F32, spare, lambda _: np.zeros(spare, np.float32))
        qkv = tuple(g.op("concat", one, zeros, 0) for one in qkv)
    q, k, v = (g.reshape(one, (tokens, heads, wide)) for one in qkv)
    shape = (
        int(counts.sum()),
        PAGE_SIZE * PagedAttentionBackend(own, F16, F16).bytes_per_token(layer),
    )
    positions = np.arange(tokens) - np.repeat(lengths.cumsum() - lengths, lengths)
    lists = np.repeat(3 * tokens + counts.cumsum() - counts, lengths)
    entries = np.stack([positions, np.repeat(lengths, lengths), lists], axis=1)
    table = np.append(entries, np.arange(shape[0])).astype(np.int32)
    pages = Pages(
        pool=g.step_input(f"pool {shape}", I8, shape, lambda _: np.zeros(shape, np.uint8)),
        key_type=F16,
        value_type=F16,
        table=g.step_input(f"pages of {hash(node.subject)}", I32, table.shape, lambda _: table),
        tokens=tokens,
        longest=int(counts.max()) * PAGE_SIZE,
    )
    written = own.remember(g, layer, pages, Heads(node=k), v)
    mixed = own.attend(g, layer, pages, Heads(node=q), None, written)
    return g.reshape(g.view(mixed, (tokens * heads, size), (wide,)), node.shape)


def _flash(g: GraphBuilder, shape: Shape, q: Handle, k: Handle, v: Handle) -> Handle:
    k, v = (g.op("cast", g.swap_outer(one), F16.id) for one in (k, v))
    return g.flash_attention(
        g.swap_outer(q), k, v, mask=ffi.NULL, scale=shape[-1] ** -0.5, soft_cap=0, sinks=None
    )


def _plain(g: GraphBuilder, shape: Shape, q: Handle, k: Handle, v: Handle) -> Handle:
    windows, tokens, heads, size = shape
    k, width = g.op("cont", g.swap_outer(k)), heads * size
    v = g.op("cont", g.op("transpose", g.swap_outer(v)))
    step = max(_SCORES_PER_RUN // (windows * tokens * heads), math.ceil(tokens / _MAX_RUNS))
    runs, strides = [], (tokens * width, width, size)
    for first in range(0, tokens, step):
        count = min(step, tokens - first)
        queries = g.view(q, (windows, count, heads, size), strides, offset=first * width)
        scores = g.product_in_f32(k, g.op("cont", g.swap_outer(queries)))
        mixed = g.product_in_f32(v, g.op("soft_max_ext", scores, None, size**-0.5, 0))
        runs.append(g.reshape(g.op("cont", g.swap_outer(mixed)), (windows, count, width)))
    return functools.reduce(lambda a, b: g.op("concat", a, b, 1), runs)
