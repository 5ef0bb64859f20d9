"""Converts between the tiles of kernels/pages.h and ggml's rows, without changing a value."""

import numpy as np

from llamaloom.hookspecs.kernels import Bytes, TensorType

PAGE = 16
_BLOCK, _HALF = 32, 2


def tiles_to_rows(tiles: Bytes, kind: TensorType, *, transposed: bool) -> Bytes:
    """From (pages, heads, bytes) to (slots, bytes)."""
    pages, heads, size = tiles.shape

    def by_slot(data: Bytes, unit: int) -> Bytes:
        if transposed:
            return data.reshape(pages, heads, -1, PAGE, unit).transpose(0, 3, 1, 2, 4)
        return data.reshape(pages, heads, PAGE, -1).swapaxes(1, 2)

    if kind.block == 1:
        return by_slot(tiles, _HALF).reshape(pages * PAGE, -1)
    scales, quants = np.split(tiles, [size // kind.block_bytes * _HALF], axis=2)
    levels = by_slot(_unpack(quants, kind), 1)
    fields = by_slot(scales, _HALF).reshape(-1, _HALF), _pack(levels, kind)
    return np.concatenate(fields, axis=1).reshape(pages * PAGE, -1)


def rows_to_tiles(rows: Bytes, kind: TensorType, heads: int, *, transposed: bool) -> Bytes:
    pages = len(rows) // PAGE

    def by_head(data: Bytes, unit: int) -> Bytes:
        order = (0, 2, 3, 1, 4) if transposed else (0, 2, 1, 3, 4)
        return data.reshape(pages, PAGE, heads, -1, unit).transpose(order).reshape(pages, heads, -1)

    if kind.block == 1:
        return by_head(rows, _HALF)
    scales, quants = np.split(rows.reshape(-1, kind.block_bytes), [_HALF], axis=1)
    packed = _pack(by_head(_unpack(quants, kind), 1), kind).reshape(pages, heads, -1)
    return np.concatenate([by_head(scales, _HALF), packed], axis=2)


def _unpack(quants: Bytes, kind: TensorType) -> Bytes:
    """A byte for each value."""
    blocks = quants.reshape(-1, kind.block_bytes - _HALF)
    return blocks if kind.name == "Q8_0" else np.concatenate([blocks & 15, blocks >> 4], axis=1)


def _pack(levels: Bytes, kind: TensorType) -> Bytes:
    blocks = levels.reshape(-1, _BLOCK)
    return blocks if kind.name == "Q8_0" else blocks[:, :16] | blocks[:, 16:] << np.uint8(4)
