"""Writes a GGUF file, with one tensor in memory at a time."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from ..config.host import default_threads
from ..errors import ConversionError
from ..ggml.types import F32, TensorType, quantize
from .output import atomic_output

_VALUES_PER_TASK = 1 << 18
_F16_MAX = 65504.0
_ALIGNMENT = gguf.GGUF_DEFAULT_ALIGNMENT


@dataclass(frozen=True)
class OutputTensor:
    name: str
    shape: tuple[int, ...]
    type: TensorType
    load: Callable[[], NDArray[np.float32]]
    origin: str
    """Where its values come from, for messages."""


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Sequence[OutputTensor],
    *,
    progress: bool = False,
) -> None:
    """A lone int is written as uint32, one in a list as int32, and every float as float32."""
    size = sum(tensor.type.nbytes(tensor.shape) for tensor in tensors)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(atomic_output(path, size=size))
        advance = stack.enter_context(_progress_bar(size, shown=progress))
        pool = ThreadPoolExecutor(default_threads())
        stack.callback(pool.shutdown, cancel_futures=True)

        # The library takes only whole tensors, and loses the cause when writing one fails. So it
        # writes the header, and the data is appended here.
        _write_header(Path(file.name), architecture, metadata, tensors)
        file.seek(0, 2)
        file.write(bytes(-file.tell() % _ALIGNMENT))
        for tensor in tensors:
            for data in pool.map(functools.partial(_encode, tensor), _pieces(tensor)):
                advance(file.write(data.data))
            file.write(bytes(-file.tell() % _ALIGNMENT))


def _write_header(
    path: Path, architecture: str, metadata: Mapping[str, Any], tensors: Sequence[OutputTensor]
) -> None:
    with contextlib.closing(gguf.GGUFWriter(path, architecture)) as writer:
        for key, value in metadata.items():
            unsigned = type(value) is int and value >= 0
            kind = gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            if isinstance(value, bytes):  # The library would write it as a text.
                kind = gguf.GGUFValueType.ARRAY
            writer.add_key_value(key, value, kind)
        for tensor in tensors:
            writer.add_tensor_info(
                tensor.name,
                tensor.shape,
                np.dtype(np.float32),
                tensor.type.nbytes(tensor.shape),
                raw_dtype=gguf.GGMLQuantizationType(tensor.type.id),
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _pieces(tensor: OutputTensor) -> list[NDArray[np.float32]]:
    width = tensor.shape[-1]
    rows = tensor.load().reshape(math.prod(tensor.shape[:-1]), width)
    step = max(1, _VALUES_PER_TASK // width)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _encode(tensor: OutputTensor, rows: NDArray[np.float32]) -> NDArray[np.uint8]:
    peak = float(np.abs(rows).max())
    if not math.isfinite(peak):
        raise ConversionError(
            f"The tensor {tensor.origin} holds NaN or infinite values. "
            "The checkpoint is damaged: download it again, or use another."
        )
    # The quantized types keep their scales in F16.
    if peak > _F16_MAX and tensor.type is not F32:
        raise ConversionError(
            f"The tensor {tensor.origin} holds a value of magnitude {peak:.6g}, beyond the "
            f"{_F16_MAX:.0f} that F16 can store. Convert to F32."
        )
    return quantize(rows, tensor.type)


@contextlib.contextmanager
def _progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[int], object]]:
    if not shown:
        yield lambda _: None
        return
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else 5
    with tqdm(
        desc="Converting", total=total, unit="B", unit_scale=True, mininterval=interval
    ) as bar:
        yield bar.update
