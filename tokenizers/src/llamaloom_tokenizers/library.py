"""Loads the library that is compiled from `loops/`. A call to it releases the GIL."""

import ctypes
import functools
import json
from ctypes import c_bool, c_int64, c_void_p
from pathlib import Path

import numpy as np

from llamaloom.errors import PluginError

from .packing import Packed

_FOLDER = Path(__file__).with_name("native")
_SIGNATURES = {
    "loom_fill": (None, [c_void_p]),
    "loom_encode": (c_bool, [*[c_void_p] * 3, c_int64, c_void_p]),
    "loom_map": (c_int64, [*[c_void_p] * 5, c_int64, c_int64, *[c_void_p, c_int64] * 2]),
    "loom_translate": (None, [c_void_p] * 6),
}


class Texts(ctypes.Structure):
    """As in texts.h. The library keeps no memory, so each structure holds on to its arrays."""

    _fields_ = (("codes", c_void_p), ("edges", c_void_p), ("count", c_int64))

    def __init__(self, texts: Packed) -> None:
        self._codes = np.ascontiguousarray(texts.codes, np.uint32)
        self._edges = np.ascontiguousarray(texts.edges, np.int64)
        super().__init__(self._codes.ctypes.data, self._edges.ctypes.data, len(texts.edges) - 1)


@functools.cache
def library() -> ctypes.CDLL:
    try:
        built = json.loads((_FOLDER / "build.json").read_bytes())["libraries"]
        calls = ctypes.CDLL(str(_FOLDER / built["tokenizers"]["file"]))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(calls, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, ValueError, KeyError, AttributeError) as error:
        raise PluginError(
            f"The tokenizers' compiled library cannot be loaded: {error}. "
            "Install llamaloom-tokenizers again."
        ) from error
    return calls
