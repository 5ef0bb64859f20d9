"""Reads and writes a base model's logits in llama-perplexity's --kl-divergence-base format.

"_logits_" | n_ctx, vocabulary, chunks: int32 | the chunks' tokens: int32 | a row for each target
row:  step, least: float32 | uint16 steps above the least log-probability, padded to an even count
"""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import InputError
from .chunks import Row, TokenChunks, targets
from .scores import FLOOR

_HEADER = struct.Struct("<8siii")
_MAGIC = b"_logits_"
_STEPS = 0xFFFF


class Unchanged:
    """An existing output file, which is compared with the bytes written and never changed."""

    def __init__(self, file: BinaryIO, path: Path, size: int) -> None:
        self._file, self._path, self._same_size = file, path, file.seek(0, 2) == size
        file.seek(0)

    def write(self, data: bytes) -> None:
        if not self._same_size or self._file.read(len(data)) != data:
            raise InputError(
                f"{self._path} does not hold this model's logits for this text, and is not written "
                "over. To measure against it, add --kl-divergence. Otherwise delete it, or name "
                "another file."
            )


Output = BinaryIO | Unchanged


def file_size(chunks: TokenChunks, vocabulary: int) -> int:
    rows = len(chunks) * len(targets(chunks[0]))
    return _HEADER.size + chunks.nbytes + rows * _row_size(vocabulary)


def write_header(file: Output, chunks: TokenChunks, vocabulary: int) -> None:
    file.write(_HEADER.pack(_MAGIC, chunks.shape[1], vocabulary, len(chunks)) + chunks.tobytes())


def write_row(file: Output, row: Row) -> None:
    least = max(row.min(), row.max() + FLOOR)
    step = (row.max() - least) / _STEPS
    steps = np.rint((row - least) / (step or 1)).clip(0, _STEPS).astype("<u2")
    data = struct.pack("<ff", step, least) + steps.tobytes()
    file.write(data.ljust(_row_size(len(row)), b"\0"))


class SavedLogits:
    """A reader of a base model's saved logits."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        size = file.seek(0, 2)
        file.seek(0)
        magic, chunk_size, self.vocabulary, count = _HEADER.unpack(file.read(20).ljust(20, b"\0"))
        if magic != _MAGIC or min(chunk_size, self.vocabulary, count) < 1:
            raise self._damaged("it is not a file of logits")
        if _HEADER.size + 4 * chunk_size * count > size:
            raise self._damaged("it is truncated")
        tokens = np.frombuffer(file.read(4 * chunk_size * count), "<i4")
        self.chunks: TokenChunks = tokens.reshape(count, -1)
        if file_size(self.chunks, self.vocabulary) > size:
            raise self._damaged("it is truncated")

    def read_row(self) -> Row:
        data = self._file.read(_row_size(self.vocabulary))
        step, least = struct.unpack_from("<ff", data)
        if not (step >= 0 and -1e4 < least <= least + step * _STEPS < 1):
            raise self._damaged("it holds values that are not probabilities")
        row: Row = np.frombuffer(data, "<u2", self.vocabulary, 8).astype(np.float32)
        return row * np.float32(step) + np.float32(least)

    def _damaged(self, cause: str) -> InputError:
        return InputError(
            f"{self._path} cannot serve as the base: {cause}. "
            "Make it by running the base model with --kl-divergence-base alone."
        )


def _row_size(vocabulary: int) -> int:
    return 8 + 2 * (vocabulary + vocabulary % 2)
