"""Calls the kernels of recoding.cpp and quantizing.cpp."""

from ctypes import c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from llamaloom.hookspecs.kernels import Bytes, TensorType

from .library import Library


def recode(
    library: Library,
    data: Bytes,
    old: TensorType,
    new: TensorType,
    importance: NDArray[np.float32] | None,
) -> Bytes | None:
    if (count := data.size // old.block_bytes * old.block) % 32 or count % new.block:
        return None
    result = np.empty(new.nbytes((count,)), np.uint8)
    source, target = (c_void_p(array.ctypes.data) for array in (data, result))
    if library.calls.loom_recode(old.id, source, new.id, target, c_int64(count)):
        return result  # Importance makes no difference to these types.
    weights, columns = None, 0
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32)
        weights, columns = c_void_p(importance.ctypes.data), importance.size
    if old.name != "F32" or columns % new.block:
        return None
    done = library.calls.loom_quantize(source, new.id, target, c_int64(count), weights, columns)
    return result if done else None
