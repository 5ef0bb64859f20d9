"""Puts the nodes of kernels/attention.cpp and kernels/pages.cpp into graphs."""

import ctypes
from ctypes import c_float, c_int32, c_void_p

import numpy as np

from llamaloom import nn
from llamaloom.hookspecs import kernels
from llamaloom.hookspecs.kernels import Bytes, Graph, Heads, Node, Pages, TensorType

from .library import Library
from .tiles import PAGE, rows_to_tiles, tiles_to_rows

_MEMORY_TYPES = {"F16", "Q8_0", "Q4_0"}
# With fewer key-value heads than this for each thread, some threads would wait for the others.
_HEADS_PER_THREAD = 4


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
        ("latent", c_int32),
    )


class CpuAttention(kernels.PagedAttention):
    latent = True

    def __init__(self, library: Library) -> None:
        self.name = library.name
        self._library = library
        self._team = library.new_team()
        self._segment = library.constant("segment")

    def supports(self, layer: nn.Attention, key_type: TensorType, value_type: TensorType) -> bool:
        return (
            {key_type.name, value_type.name} <= _MEMORY_TYPES
            and layer.head_size % 16 == layer.value_size % 16 == 0
            and not (layer.latent and layer.value_size == layer.head_size)
            and max(layer.head_size, layer.value_size) <= self._library.constant("largest_head")
        )

    def to_rows(
        self, layer: nn.Attention, key_type: TensorType, value_type: TensorType, pages: Bytes
    ) -> tuple[Bytes, Bytes]:
        heads = pages.reshape(len(pages), layer.kv_heads, -1)
        keys, values = np.split(heads, [key_type.nbytes((PAGE, layer.head_size))], axis=2)
        keys = tiles_to_rows(keys, key_type, transposed=True)
        if layer.latent:
            return keys, keys[:, :0]
        return keys, tiles_to_rows(values, value_type, transposed=False)

    def from_rows(
        self,
        layer: nn.Attention,
        key_type: TensorType,
        value_type: TensorType,
        keys: Bytes,
        values: Bytes,
    ) -> Bytes:
        keys = rows_to_tiles(keys, key_type, layer.kv_heads, transposed=True)
        if layer.latent:
            return keys.reshape(len(keys), -1)
        values = rows_to_tiles(values, value_type, layer.kv_heads, transposed=False)
        return np.concatenate([keys, values], axis=2).reshape(len(keys), -1)

    def remember(self, g: Graph, layer: nn.Attention, pages: Pages, k: Heads, v: Node) -> Node:
        sources = [pages.pool, pages.table, k.rotations, k.node, v]
        return g.custom(
            self._library.node("remember"), self._settings(layer, pages, k), sources, (1,)
        )

    def attend(
        self, g: Graph, layer: nn.Attention, pages: Pages, q: Heads, sinks: Node | None, after: Node
    ) -> Node:
        attend, settings = self._library.node("attend"), self._settings(layer, pages, q)
        sources = [pages.pool, pages.table, q.rotations, q.node, sinks]
        shape = pages.tokens, layer.heads * layer.value_size
        if g.threads == 1 or pages.tokens * layer.kv_heads >= _HEADS_PER_THREAD * g.threads:
            return g.custom(attend, settings, [*sources, after], shape)

        settings.segments = -(-pages.longest // self._segment)
        each = (pages.tokens, layer.heads, settings.segments, 2 + layer.value_size)
        partials = g.custom(attend, settings, [*sources, after], each)
        sources = [None, pages.table, None, None, sinks, partials]
        return g.custom(self._library.node("merge"), settings, sources, shape)

    def _settings(self, layer: nn.Attention, pages: Pages, heads: Heads) -> _Attention:
        return _Attention(
            team=ctypes.addressof(self._team),
            tokens=pages.tokens,
            heads=layer.heads,
            kv_heads=layer.kv_heads,
            head_size=layer.head_size,
            value_size=layer.value_size,
            key_type=pages.key_type.id,
            value_type=(pages.key_type if layer.latent else pages.value_type).id,
            rotated=heads.rope.size if heads.rope else 0,
            interleaved=heads.rope.interleaved if heads.rope else False,
            scale=layer.scale,
            soft_cap=layer.soft_cap,
            causal=layer.causal,
            window=layer.window,
            latent=layer.latent,
        )
