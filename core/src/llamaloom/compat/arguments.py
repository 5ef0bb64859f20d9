"""Translates llama-cpp-python's arguments."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np

from ..config.options import CacheType
from ..engine.requests.pooling_request import POOLINGS
from ..errors import UnsupportedError
from ..ggml.types import TYPES_BY_NAME

_CACHE_TYPES: dict[int | None, str] = {None: "f16"}
_CACHE_TYPES |= {TYPES_BY_NAME[name.upper()].id: name for name in get_args(CacheType)}
_NUMBERED: Mapping[str, Mapping[Any, str | None]] = {
    "rope_scaling_type": {None: None, -1: None, 0: "none", 1: "linear", 2: "yarn"},
    "pooling_type": {None: None, -1: None, **dict(enumerate(POOLINGS))},
    "attention_type": {None: None, -1: None, 0: "causal", 1: "non-causal"},
    "numa": {None: None, 0: None, 1: "distribute", 2: "isolate", 3: "numactl"},
    "split_mode": {None: "layer", 0: "none", 1: "layer", 2: "row", 3: "tensor"},
    "type_k": _CACHE_TYPES,
    "type_v": _CACHE_TYPES,
}


def named(argument: str, number: object) -> Any:
    """What one of llama.cpp's numbers stands for. None is the default."""
    names = _NUMBERED[argument]
    if not isinstance(number, int | np.integer | None) or number not in names:
        choices = [f"{n} ({name or 'the default'})" for n, name in names.items() if n is not None]
        raise UnsupportedError(f"{argument}={number!r} is not supported. Use {', '.join(choices)}.")
    return names[number]


def passed_on(arguments: Mapping[str, Any], *own: str) -> dict[str, Any]:
    """A method's `locals()` without those that it handles itself, and with its `kwargs`."""
    rest = {name: value for name, value in arguments.items() if name not in ("self", *own)}
    extra: dict[str, Any] = rest.pop("kwargs", {})
    return rest | extra
