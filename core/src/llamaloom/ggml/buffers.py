"""Memory for tensors' data: mapped files, anonymous mappings and a device's own buffers."""

import ctypes
import io
import itertools
import mmap
import os
import sys
from array import array
from collections.abc import Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from ..errors import ComputeError
from .arena import Arena
from .library import Handle, ffi, lib, text

Data = Union[NDArray[Any], "array[int]", bytes]
ALIGNMENT = 64
_ANONYMOUS: dict[str, Any] = {}
if sys.platform != "win32":
    _NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    _ANONYMOUS["flags"] = mmap.MAP_PRIVATE | _NO_RESERVE


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class HostBuffer:
    """Mapped host memory that tensors can be placed in, unmapped when no array views it."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.bytes: NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)
        self._mapping = mapping
        self._base = ffi.cast("char *", self.bytes.ctypes.data)
        self._buffer = lib.ggml_backend_cpu_buffer_from_ptr(self._base, len(mapping))

    @classmethod
    def of_file(cls, file: io.FileIO) -> "HostBuffer":
        try:
            return cls(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except (OSError, ValueError) as error:
            raise ComputeError(f"{file.name} cannot be mapped ({error}). Try --no-mmap.") from error

    @classmethod
    def anonymous(cls, size: int, *, purpose: str) -> "HostBuffer":
        """Zeros, which take up memory only where they are written."""
        try:
            return cls(mmap.mmap(-1, max(size, 1), **_ANONYMOUS))
        except (OSError, OverflowError) as error:
            raise out_of_memory(f"{size >> 20:,} MiB for {purpose}") from error

    @classmethod
    def holding(
        cls, tensors: Sequence[Handle], *, purpose: str
    ) -> "tuple[HostBuffer, list[NDArray[np.uint8]]]":
        """A zeroed buffer with these tensors placed in it, and each one's bytes."""
        sizes = [lib.ggml_nbytes(tensor) for tensor in tensors]
        *offsets, total = itertools.accumulate(map(_aligned, sizes), initial=0)
        buffer = cls.anonymous(total, purpose=purpose)
        for tensor, offset in zip(tensors, offsets, strict=True):
            buffer.place(tensor, offset)
        return buffer, [buffer.bytes[at : at + n] for at, n in zip(offsets, sizes, strict=True)]

    def mark_as_weights(self) -> None:
        _mark_as_weights(self._buffer)

    def place(self, tensor: Handle, offset: int) -> None:
        lib.ggml_backend_tensor_alloc(self._buffer, tensor, self._base + offset)

    def advise(self, advice: str, offset: int = 0, size: int | None = None) -> None:
        """Pass on a hint such as "WILLNEED", where the system knows it."""
        option = getattr(mmap, "MADV_" + advice, None)
        start = offset - offset % mmap.PAGESIZE
        end = len(self._mapping) if size is None else offset + size
        try:
            if sys.platform != "win32" and option is not None:
                self._mapping.madvise(option, start, end - start)
        except OSError:
            return  # The kernel was built without it.

    def close(self) -> None:
        lib.ggml_backend_buffer_free(self._buffer)
        del self.bytes, self._mapping, self._buffer


class DeviceBuffer:
    """A ggml buffer that holds every tensor of an arena: weights, or else zeros."""

    def __init__(self, arena: Arena, buffer_type: Handle, *, weights: bool, purpose: str) -> None:
        self._buffer = lib.ggml_backend_alloc_ctx_tensors_from_buft(arena.context, buffer_type)
        if not self._buffer:
            raise out_of_memory(purpose)
        if weights:
            _mark_as_weights(self._buffer)
        else:
            lib.ggml_backend_buffer_clear(self._buffer, 0)

    def close(self) -> None:
        lib.ggml_backend_buffer_free(self._buffer)
        del self._buffer


class PretendBuffer:
    """A buffer of no size, which is enough to measure a graph that uses its tensors."""

    def __init__(self, buffer_type: Handle, *, weights: bool) -> None:
        self._buffer = lib.ggml_backend_buft_alloc_buffer(buffer_type, 0)
        if weights:
            _mark_as_weights(self._buffer)

    def place(self, tensor: Handle) -> Handle:
        tensor.buffer = self._buffer
        return tensor

    def close(self) -> None:
        lib.ggml_backend_buffer_free(self._buffer)


def _mark_as_weights(buffer: Handle) -> None:
    """ggml's scheduler runs an operation where its weights are."""
    lib.ggml_backend_buffer_set_usage(buffer, lib.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)


def write(tensor: Handle, values: Data) -> None:
    """Set all of a tensor's data, unless the graph does not use it and so gave it none."""
    if tensor.data:
        source = ffi.from_buffer(values)
        lib.ggml_backend_tensor_set(tensor, source, 0, _whole(tensor, source))


class Staged:
    """A tensor with an array of its size, checked now so that a later copy takes one call."""

    __slots__ = "_data", "_size", "_tensor"

    def __init__(self, tensor: Handle, values: Data) -> None:
        self._tensor, self._data = tensor, ffi.from_buffer(values)
        self._size = _whole(tensor, self._data)

    def write(self) -> None:
        """Copy what the array holds by now, as `write` does."""
        if self._tensor.data:
            lib.ggml_backend_tensor_set(self._tensor, self._data, 0, self._size)

    def read(self) -> None:
        lib.ggml_backend_tensor_get(self._tensor, self._data, 0, self._size)


def read(tensor: Handle, into: NDArray[Any]) -> None:
    target = ffi.from_buffer(into)
    lib.ggml_backend_tensor_get(tensor, target, 0, _whole(tensor, target))


def write_part(tensor: Handle, values: NDArray[np.uint8], offset: int) -> None:
    source = ffi.from_buffer(np.ascontiguousarray(values))
    lib.ggml_backend_tensor_set(tensor, source, offset, _within(tensor, offset, len(source)))


def read_part(tensor: Handle, into: NDArray[np.uint8], offset: int) -> None:
    target = ffi.from_buffer(into)
    lib.ggml_backend_tensor_get(tensor, target, offset, _within(tensor, offset, len(target)))


def _within(tensor: Handle, offset: int, size: int) -> int:
    if offset + size > lib.ggml_nbytes(tensor):
        raise ComputeError(f"{text(tensor.name)!r} has no {size} bytes at {offset}.")
    return size


def _whole(tensor: Handle, data: Handle) -> int:
    size: int = lib.ggml_nbytes(tensor)
    if size != len(data):
        raise ComputeError(f"{text(tensor.name)!r} holds {size} bytes, not {len(data)}.")
    return size


def lock(tensor: Handle) -> None:
    """Keep a host tensor's data in RAM for as long as it exists, or raise OSError."""
    if sys.platform == "win32":
        raise OSError("locking memory is not supported on Windows")
    address = ctypes.c_void_p(int(ffi.cast("uintptr_t", tensor.data)))
    if ctypes.CDLL(None, use_errno=True).mlock(address, ctypes.c_size_t(lib.ggml_nbytes(tensor))):
        raise OSError(os.strerror(ctypes.get_errno()))


def out_of_memory(what: str) -> ComputeError:
    return ComputeError(
        f"Not enough memory to allocate {what}. "
        "Lower the context (-c) or the batch size (-ub), or use a smaller quantization."
    )
