"""The tensors to write, each split into small encoding tasks for a thread pool."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ConversionError
from ...ggml.types import TensorType
from ...modelfile import ModelFile, TensorInfo
from ..quantize.codec import decode, encode_rows

Values = NDArray[np.float32]
Rows = Callable[[int, int], Values]
"""From the first row and the end. The rows of all experts count on."""
Task = Callable[[], NDArray[np.uint8]]

_VALUES_PER_TASK = 1 << 18
_BYTES_PER_COPY = 1 << 22
_F16_MAX = 65504.0


@dataclass(frozen=True)
class TensorSource:
    """An input tensor: its name, shape and type, and how to read its rows."""

    name: str
    shape: tuple[int, ...]
    type: TensorType
    """What it is written as, unless it is quantized."""
    origin: str
    """For messages."""
    open: Callable[[], Rows]
    read: Callable[[int, int], NDArray[np.uint8]] | None = None
    """From the first byte and a count, if it is stored in `type` already."""
    fixed: bool = False
    """It is never quantized."""
    fp8_scales: Callable[[], Values] | None = None
    """If a checkpoint has it in F8_E4M3 with one scale, or one for each expert: those."""

    @classmethod
    def in_file(cls, file: ModelFile, tensor: TensorInfo, *, fixed: bool = False) -> "TensorSource":
        width = tensor.shape[-1]
        size = tensor.type.nbytes((width,))

        def read(start: int, count: int) -> NDArray[np.uint8]:
            return file.read(tensor, np.empty(count, np.uint8), start=start)

        def rows(first: int, end: int) -> Values:
            data = read(first * size, (end - first) * size)
            return decode(data, tensor.type).reshape(-1, width)

        origin, fixed = f"{tensor.name} in {tensor.path}", fixed or not tensor.type.holds_weights
        return cls(tensor.name, tensor.shape, tensor.type, origin, lambda: rows, read, fixed)

    @classmethod
    def whole(
        cls,
        name: str,
        shape: tuple[int, ...],
        kind: TensorType,
        load: Callable[[], Values],
        *,
        origin: str,
        fixed: bool = False,
    ) -> "TensorSource":
        """One that can only be loaded all at once."""

        def open() -> Rows:
            values = load().reshape(-1, shape[-1])
            return lambda first, end: values[first:end]

        return cls(name, shape, kind, origin, open, fixed=fixed)

    @property
    def matrices(self) -> tuple[int, int]:
        """How many it holds, and the rows of each."""
        return math.prod(self.shape[:-2]), math.prod(self.shape[-2:-1])


@dataclass(frozen=True)
class OutputTensor:
    """A tensor to write: its source, its target type and its imatrix weights."""

    source: TensorSource
    type: TensorType
    importance: Values | None = None
    """A row for each of the source's matrices."""
    checked: bool = True
    """Whether values that are not numbers are refused, where the bytes are only copied."""

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.source.shape)

    def tasks(self) -> Iterator[Task]:
        """Their results, in this order, are the tensor's bytes."""
        if self.source.read and self.type is self.source.type:
            step = _BYTES_PER_COPY - _BYTES_PER_COPY % self.type.block_bytes
            for start in range(0, self.nbytes, step):
                yield functools.partial(self._copy, self.source.read, start, step)
        elif self.nbytes:
            rows, (count, height) = self.source.open(), self.source.matrices
            step = max(1, _VALUES_PER_TASK // self.source.shape[-1])
            for matrix in range(count):
                end = (matrix + 1) * height
                for first in range(end - height, end, step):
                    yield functools.partial(self.encode, rows, first, min(first + step, end))

    def encode(self, rows: Rows, first: int, end: int) -> NDArray[np.uint8]:
        """Rows of one matrix."""
        values, matrix = rows(first, end), first // self.source.matrices[1]
        # The quantized types keep their scales in F16.
        if (peak := self._peak(values)) > _F16_MAX and self.type.name not in ("F32", "BF16"):
            raise ConversionError(
                f"The tensor {self.source.origin} holds a value of magnitude {peak:.6g}, beyond "
                f"the {_F16_MAX:.0f} that F16 can store. Choose BF16 or F32."
            )
        importance = None if self.importance is None else self.importance[matrix]
        return encode_rows(values, self.type, importance)

    def _copy(
        self, read: Callable[[int, int], NDArray[np.uint8]], start: int, count: int
    ) -> NDArray[np.uint8]:
        data = read(start, count)
        if self.checked and self.type.holds_weights:
            self._peak(decode(data, self.type))
        return data

    def _peak(self, values: Values) -> float:
        peak = float(np.maximum(values.max(), -values.min()))
        if not math.isfinite(peak):
            raise ConversionError(
                f"The tensor {self.source.origin} holds NaN or infinite values. "
                "The model is damaged: download it again, or use another."
            )
        return peak
