"""A GPU's buffer over part of a memory-mapped file."""

import mmap
from collections.abc import Sequence

from ..errors import ComputeError
from .buffers import HostBuffer, out_of_memory
from .devices import Device
from .library import Handle, ffi, lib

MAPPED_ALIGNMENT = 32
"""The kernels of a device may count on a tensor's address being a multiple of this."""


class MappedRange:
    """The pages of `mapping` that hold these weights, each at its offset, as the device's own.

    Nothing is copied. The device may pin every page of the range. Close it before the mapping.
    """

    def __init__(
        self, device: Device, mapping: HostBuffer, weights: Sequence[tuple[Handle, int]]
    ) -> None:
        base = ffi.cast("char *", mapping.bytes.ctypes.data)
        start = min(offset for _, offset in weights) // mmap.PAGESIZE * mmap.PAGESIZE
        end = max(offset + lib.ggml_nbytes(tensor) for tensor, offset in weights)
        largest = max(lib.ggml_nbytes(tensor) for tensor, _ in weights)
        self._buffer = lib.ggml_backend_dev_buffer_from_host_ptr(
            device.handle, base + start, end - start, largest
        )
        if not self._buffer:
            raise out_of_memory(f"the mapped weights on {device.name}")
        lib.ggml_backend_buffer_set_usage(self._buffer, lib.GGML_BACKEND_BUFFER_USAGE_WEIGHTS)
        for tensor, offset in weights:
            fits = offset + lib.ggml_backend_buffer_get_alloc_size(self._buffer, tensor) <= end
            if not fits or lib.ggml_backend_tensor_alloc(self._buffer, tensor, base + offset):
                self.close()
                raise ComputeError(f"{device.name} cannot use the file's layout. Try --no-mmap.")

    def close(self) -> None:
        lib.ggml_backend_buffer_free(self._buffer)
        del self._buffer
