"""Calls the kernels of recoding.cpp."""

import ctypes

import numpy as np

from llamaloom.hookspecs.kernels import Bytes, TensorType

from .library import Library


def recode(library: Library, data: Bytes, old: TensorType, new: TensorType) -> Bytes | None:
    if (count := data.size // old.block_bytes * old.block) % 32 or count % new.block:
        return None
    result = np.empty(new.nbytes((count,)), np.uint8)
    source, target = (ctypes.c_void_p(array.ctypes.data) for array in (data, result))
    done = library.calls.loom_recode(old.id, source, new.id, target, ctypes.c_int64(count))
    return result if done else None
