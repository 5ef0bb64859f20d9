"""Asks a device what it can do, with small graphs that are never run."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from .arena import Arena, Shape
from .devices import Device
from .library import Handle, lib
from .types import F16, F32, I32, I64, TYPES, TensorType

_TOKENS, _CELLS = 512, 256


@contextlib.contextmanager
def _product(
    kind: TensorType, shape: Shape, *, tokens: int = _TOKENS, buffer_type: Handle = None
) -> Iterator[Handle]:
    arena = Arena(4)
    weight = arena.tensor(kind, shape)
    if buffer_type:
        weight.buffer = lib.ggml_backend_buft_alloc_buffer(buffer_type, 0)
    try:
        if len(shape) == 2:
            yield arena.op("mul_mat", weight, arena.tensor(F32, (tokens, shape[-1])))
        else:
            x, chosen = arena.tensor(F32, (tokens, 1, shape[-1])), arena.tensor(I32, (tokens, 1))
            yield arena.op("mul_mat_id", weight, x, chosen)
    finally:
        lib.ggml_backend_buffer_free(weight.buffer)


def holds(device: Device, kind: TensorType, shape: Shape) -> bool:
    """Whether the device can hold such a tensor. Vulkan has a size limit, and ggml would abort."""
    arena = Arena(1)
    return device.runs(arena.tensor(kind, shape))


def multiplies(device: Device, kind: TensorType, shape: Shape, buffer_type: Handle = None) -> bool:
    """Whether the device can multiply by such a matrix, or by one for each expert."""
    with _product(kind, shape, tokens=8, buffer_type=buffer_type) as product:
        return device.runs(product) and holds(device, kind, shape)


def takes_batches(device: Device, kind: TensorType, shape: Shape, tokens: int) -> bool:
    """Whether the device would multiply this many tokens by a weight in the host's memory."""
    with _product(kind, shape, tokens=tokens) as product:
        willing = device.kind == "accelerator" or device.fetches_for(product)
        return willing and device.runs(product)


def repacking_buffer_type(device: Device, kind: TensorType, shape: Shape) -> Handle | None:
    """The buffer type in whose own layout the device multiplies by such weights, if any."""
    for buffer_type in device.repacking_buffer_types():
        with _product(kind, shape, buffer_type=buffer_type) as product:
            if device.runs(product):
                return buffer_type
    return None


def stores_rows(device: Device, kind: TensorType, shape: Shape) -> bool:
    """Whether the device can hold such a KV cache tensor, and write and read its rows."""
    arena = Arena(7)
    pool, row = arena.tensor(kind, shape), arena.tensor(F32, (1, shape[-1]))
    write = arena.op("set_rows", pool, row, arena.tensor(I64, (1,)))
    read = arena.op("get_rows", pool, arena.tensor(I32, (1,)))
    return all(map(device.runs, (pool, write, read)))


class FlashShape(NamedTuple):
    """All that decides whether a device has flash attention for a layer, as integers."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    key_type: int
    value_type: int
    alibi: bool = False
    row_lists: bool = False

    @property
    def is_valid(self) -> bool:
        """Whether ggml can describe such attention without a failed assertion."""
        pairs = (self.key_type, self.head_size), (self.value_type, self.value_size)
        return (
            all(0 < size < 1 << 16 for size in self[:4])
            and self.heads % self.kv_heads == 0
            and all(kind in TYPES and size % TYPES[kind].block == 0 for kind, size in pairs)
        )


def flashes(device: Device, shape: FlashShape) -> bool:
    """Whether the device has flash attention for such heads."""
    if not shape.is_valid:
        return False
    arena = Arena(9)
    q = arena.swap_outer(arena.tensor(F32, (1, shape.heads, shape.head_size)))
    k, v = (
        arena.swap_outer(arena.tensor(TYPES[kind], (_CELLS, shape.kv_heads, size)))
        for kind, size in ((shape.key_type, shape.head_size), (shape.value_type, shape.value_size))
    )
    mask = arena.tensor(F16, (1, _CELLS))
    lists = arena.tensor(I32, (1, _CELLS)) if shape.row_lists else None
    return device.runs(
        arena.flash_attention(
            q, k, v, mask=mask, lists=lists, scale=1, soft_cap=0, sinks=None, alibi=shape.alibi
        )
    )


def finds_top(device: Device, count: int, among: int) -> bool:
    arena = Arena(2)
    return device.runs(arena.op("top_k", arena.tensor(F32, (1, among)), count))
