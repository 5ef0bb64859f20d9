"""Reads safetensors files as float32, also from BF16 and FP8, which numpy does not know.

header size (8 bytes) | JSON: name -> dtype, shape, data_offsets | tensor data
"""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ConversionError
from .files import DOWNLOAD_AGAIN, interpreting, refuse_placeholder


def _byte_values(fraction_bits: int) -> NDArray[np.float32]:
    """What each byte means as a sign, an exponent and a fraction."""
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    bias = (64 >> fraction_bits) - 1
    values = np.ldexp(fraction / (1 << fraction_bits) + (exponent > 0), exponent.clip(1) - bias)
    values[127 if fraction_bits == 3 else 124 :] = np.nan  # Infinity is as useless.
    return np.concatenate([values, -values]).astype(np.float32)


_TABLES = {"F8_E4M3": _byte_values(3), "F8_E5M2": _byte_values(2)}
_TABLES["F8_E8M0"] = np.append(np.exp2(np.arange(-127, 128)), np.nan).astype(np.float32)
_STORAGE: dict[str, np.dtype[Any]] = {
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype("<u2"),
    **dict.fromkeys(_TABLES, np.dtype("u1")),
}
FLOAT_TYPES = tuple(_STORAGE)
INTEGER_TYPES: dict[str, np.dtype[Any]] = {"I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
_MAX_HEADER = 100_000_000  # The format's own limit.
_MAX_DIMENSIONS = 16
_PIECE = 1 << 20


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's type, shape and offset in a safetensors file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    """From the start of the file."""

    def read(self) -> NDArray[np.float32]:
        """Reads piece by piece: mapped pages would stay resident for the whole conversion."""
        storage = _STORAGE[self.dtype]
        values = np.empty(math.prod(self.shape), np.float32)
        with interpreting(self.path), self.path.open("rb") as file:
            file.seek(self.offset)
            for start in range(0, values.size, _PIECE):
                piece = values[start : start + _PIECE]
                size = piece.size * storage.itemsize
                if len(data := file.read(size)) < size:
                    raise ConversionError(f"{self.path} shrank while it was being read. Try again.")
                stored = np.frombuffer(data, storage)
                if self.dtype == "BF16":  # The upper half of a float32.
                    np.left_shift(stored, 16, out=piece.view(np.uint32), dtype=np.uint32)
                elif self.dtype in _TABLES:
                    _TABLES[self.dtype].take(stored, out=piece, mode="wrap")
                else:
                    piece[:] = stored
        return values.reshape(self.shape)

    def rows(self, first: int, end: int) -> NDArray[np.float32]:
        """Some rows of a matrix."""
        width = self.shape[-1]
        offset = self.offset + first * width * _STORAGE[self.dtype].itemsize
        return StoredTensor.read(replace(self, shape=(end - first, width), offset=offset))

    def integers(self) -> NDArray[np.int64]:
        """Its values, if it has one of `INTEGER_TYPES`."""
        kind, count = INTEGER_TYPES[self.dtype], math.prod(self.shape)
        with interpreting(self.path):
            stored = np.fromfile(self.path, kind, count, offset=self.offset)
            return stored.astype(np.int64).reshape(self.shape)


def list_tensors(paths: list[Path]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        with interpreting(path):
            listed = _read_header(path)
        for tensor in listed:
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ConversionError(
                    f"The tensor {tensor.name} is in both {first.path} and {path.name}, so they "
                    "are not shards of one checkpoint. Download them again."
                )
    return tensors


def _read_header(path: Path) -> list[StoredTensor]:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        opening = file.read(256)
        refuse_placeholder(path, opening)
        length = int.from_bytes(opening[:8], "little")
        if size > 8 and (length > _MAX_HEADER or opening[8:9] != b"{"):
            raise ConversionError(f"{path} is not a safetensors file. {DOWNLOAD_AGAIN}")
        start = 8 + length
        if size <= 8 or start > size:
            raise _truncated(path, size, "its header is incomplete")
        file.seek(8)
        try:
            entries = json.loads(file.read(length))
        except RecursionError:
            raise ValueError("its header nests too deeply") from None
    entries.pop("__metadata__", None)

    tensors, position = [], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = str(entry["dtype"]), tuple(entry["shape"])
        begin, end = entry["data_offsets"]
        if not all(type(number) is int and number >= 0 for number in (*shape, begin, end)):
            raise ValueError(f"the shape and offsets of {name} are not whole numbers")
        if len(shape) > _MAX_DIMENSIONS or math.prod(filter(None, shape)) >= 1 << 56:
            raise ValueError(f"the tensor {name} cannot have the shape {shape!s:.80}")
        if not position <= begin <= end:
            raise ValueError(f"the tensor {name} overlaps another")
        storage = (_STORAGE | INTEGER_TYPES).get(dtype)
        if storage is not None and end - begin != math.prod(shape) * storage.itemsize:
            raise ValueError(f"the {dtype} tensor {name} of shape {shape} has {end - begin} bytes")
        tensors.append(StoredTensor(name, dtype, shape, path, start + begin))
        position = end
    if start + position > size:
        raise _truncated(path, size, f"its tensors end at byte {start + position:,}")
    return tensors


def _truncated(path: Path, size: int, sign: str) -> ConversionError:
    return ConversionError(
        f"{path} is truncated: it has {size:,} bytes, and {sign}. {DOWNLOAD_AGAIN}"
    )
