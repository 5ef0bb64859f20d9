"""Puts the nodes of kernels/attention.cpp, indexer.cpp and pages.cpp into graphs."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_void_p

import numpy as np

from llamaloom import nn
from llamaloom.hookspecs import kernels
from llamaloom.hookspecs.kernels import Bytes, Graph, Heads, Node, Pages, TensorType

from .library import Library

_PAGE, _SCALE_BYTES = 16, 2
_MEMORY_TYPES = {"F16", "Q8_0", "Q4_0"}
# With fewer key-value heads than this for each thread, some threads would wait for the others.
_HEADS_PER_THREAD = 4


_CHUNKED = 2
"""A value of `causal`. See pages.h."""


class _Attention(ctypes.Structure):
    _fields_ = (
        ("team", c_void_p),
        ("tokens", c_int32),
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("head_size", c_int32),
        ("value_size", c_int32),
        ("key_type", c_int32),
        ("value_type", c_int32),
        ("rotated", c_int32),
        ("interleaved", c_int32),
        ("scale", c_float),
        ("soft_cap", c_float),
        ("causal", c_int32),
        ("window", c_int32),
        ("segments", c_int32),
        ("latent", c_bool),
        ("by_slot", c_bool),
        ("block", c_int32),
        ("recent", c_int32),
        ("kept", c_int32),
        ("local", c_int32),
        ("by_head", c_bool),
    )


class CpuAttention(kernels.PagedAttention):
    latent = sparse = chunked = True

    def __init__(self, library: Library) -> None:
        self.name = library.name
        self._library = library
        self._team = library.new_team()
        self._segment = library.constant("segment")

    def supports(self, layer: nn.Attention, key_type: TensorType, value_type: TensorType) -> bool:
        size = max(layer.head_size, layer.value_size)
        if isinstance(layer, nn.SparseAttention) and not layer.latent:  # Both are gathered.
            size = layer.head_size + layer.value_size
        if isinstance(layer, nn.Indexer) and layer.heads > self._library.constant("index_heads"):
            return False
        if isinstance(layer, nn.BlockIndexer) and self._segment % layer.block:
            return False
        return (
            {key_type.name, value_type.name} <= _MEMORY_TYPES
            and layer.head_size % 16 == layer.value_size % 16 == 0
            and size <= self._library.constant("largest_head")
        )

    def extra_bytes(self, layer: nn.Attention, key_type: TensorType, value_type: TensorType) -> int:
        """A head of 16-bit integers has a scale."""
        kinds = [key_type] if layer.latent else [key_type, value_type]
        return layer.kv_heads * _SCALE_BYTES * sum(kind.block == 1 for kind in kinds)

    def to_rows(
        self, layer: nn.Attention, key_type: TensorType, value_type: TensorType, pages: Bytes
    ) -> tuple[Bytes, Bytes]:
        tokens, value_size = _PAGE * len(pages), 0 if layer.latent else layer.value_size
        keys = np.empty((tokens, key_type.nbytes((layer.kv_heads, layer.head_size))), np.uint8)
        values = np.empty((tokens, value_type.nbytes((layer.kv_heads, value_size))), np.uint8)
        self._convert(
            "to_rows", _describe(layer, key_type, value_type, tokens), pages, keys, values
        )
        return keys, values

    def from_rows(
        self,
        layer: nn.Attention,
        key_type: TensorType,
        value_type: TensorType,
        keys: Bytes,
        values: Bytes,
    ) -> Bytes:
        size = keys.shape[1] + values.shape[1] + self.extra_bytes(layer, key_type, value_type)
        pages = np.zeros((len(keys) // _PAGE, _PAGE * size), np.uint8)
        settings = _describe(layer, key_type, value_type, len(keys))
        self._convert("from_rows", settings, pages, keys, values)
        return pages

    def remember(self, g: Graph, layer: nn.Attention, pages: Pages, k: Heads, v: Node) -> Node:
        sources = [pages.pool, pages.table, k.rotations, k.node, v]
        return g.custom(
            self._library.node("remember"), self._settings(layer, pages, k), sources, (1,)
        )

    def attend(
        self, g: Graph, layer: nn.Attention, pages: Pages, q: Heads, sinks: Node | None, after: Node
    ) -> Node:
        return self._attend(g, self._settings(layer, pages, q), pages, q, sinks, after)

    def select(
        self, g: Graph, layer: nn.Indexer, pages: Pages, q: Heads, weights: Node | None, after: Node
    ) -> Node:
        settings, blocks = self._settings(layer, pages, q), pages.longest // layer.block + 1
        settings.block, settings.kept = layer.block, min(layer.kept, blocks)
        settings.local, settings.by_head = layer.local, isinstance(layer, nn.BlockIndexer)
        sources = [pages.pool, pages.table, q.rotations, q.node, weights, after]
        shape = pages.tokens, layer.selections
        room = blocks + -blocks % self._segment
        scores = g.custom(self._library.node("score_blocks"), settings, sources, (*shape, room))
        select, sources = (
            self._library.node("select_blocks"),
            [None, pages.table, *[None] * 3, scores],
        )
        return g.custom(select, settings, sources, (*shape, settings.kept), "I32")

    def attend_among(
        self,
        g: Graph,
        layer: nn.SparseAttention,
        pages: Pages,
        q: Heads,
        among: kernels.Blocks,
        sinks: Node | None,
        after: Node,
    ) -> Node:
        settings = self._settings(layer, pages, q)
        settings.block = among.size
        if isinstance(layer, nn.CompressedAttention):
            settings.recent = min(layer.recent, pages.longest)
        return self._attend(g, settings, pages, q, sinks, after, among.node)

    def _attend(
        self,
        g: Graph,
        settings: _Attention,
        pages: Pages,
        q: Heads,
        sinks: Node | None,
        after: Node,
        chosen: Node | None = None,
    ) -> Node:
        attend, heads, size = self._library.node("attend"), settings.heads, settings.value_size
        sources = [pages.pool, pages.table, q.rotations, q.node, sinks, after, chosen]
        shape = pages.tokens, heads * size
        if g.threads == 1 or pages.tokens * settings.kv_heads >= _HEADS_PER_THREAD * g.threads:
            return g.custom(attend, settings, sources, shape)

        settings.segments = -(-(pages.longest + settings.recent) // self._segment)
        partials = g.custom(
            attend, settings, sources, (pages.tokens, heads, settings.segments, 2 + size)
        )
        sources = [None, pages.table, None, None, sinks, partials, chosen]
        return g.custom(self._library.node("merge"), settings, sources, shape)

    def _convert(self, name: str, settings: _Attention, *arrays: Bytes) -> None:
        pointers = [np.ascontiguousarray(one).ctypes.data_as(c_void_p) for one in arrays]
        self._library.calls[f"loom_{name}"](ctypes.byref(settings), *pointers)

    def _settings(self, layer: nn.Attention, pages: Pages, heads: Heads) -> _Attention:
        settings = _describe(layer, pages.key_type, pages.value_type, pages.tokens)
        settings.team = ctypes.addressof(self._team)
        if heads.rope:
            settings.rotated, settings.interleaved = heads.rope.size, heads.rope.interleaved
        return settings


def _describe(
    layer: nn.Attention, key_type: TensorType, value_type: TensorType, tokens: int
) -> _Attention:
    return _Attention(
        tokens=tokens,
        heads=layer.heads,
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        value_size=layer.value_size,
        key_type=key_type.id,
        value_type=(key_type if layer.latent else value_type).id,
        scale=layer.scale,
        soft_cap=layer.soft_cap,
        causal=_CHUNKED if layer.chunked else layer.causal,
        window=layer.window,
        latent=layer.latent,
        by_slot=layer.pooled
        if isinstance(layer, nn.Indexer)
        else isinstance(layer, nn.SparseAttention),
    )
