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
_NAMED = {
    "rope_scaling": "rope_scaling_type",
    "attention": "attention_type",
    "numa": "numa",
    "cache_type_k": "type_k",
    "cache_type_v": "type_v",
}
_UNCHANGED = (
    *("lora_scale", "draft_model", "tensor_split", "op_offload", "use_mlock", "flash_attn"),
    *("n_ctx", "n_batch", "n_ubatch", "rope_freq_base", "rope_freq_scale"),
    *("yarn_ext_factor", "yarn_orig_ctx"),
)
_YARN = {"yarn_attn_factor": 1, "yarn_beta_fast": 32, "yarn_beta_slow": 1}


def named(argument: str, number: object) -> Any:
    """What one of llama.cpp's numbers stands for. None is the default."""
    names = _NUMBERED[argument]
    if not isinstance(number, int | np.integer | None) or number not in names:
        choices = [f"{n} ({name or 'the default'})" for n, name in names.items() if n is not None]
        raise UnsupportedError(f"{argument}={number!r} is not supported. Use {', '.join(choices)}.")
    return names[number]


def load_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's options for the arguments of `Llama`, or for the fewer that its server has."""
    given = arguments.get
    split = arguments["split_mode"]
    return {
        **{name: arguments[name] for name in _UNCHANGED if name in arguments},
        **{name: given(name) or 0 for name in ("n_gpu_layers", "n_threads", "n_threads_batch")},
        **{ours: named(theirs, given(theirs)) for ours, theirs in _NAMED.items()},
        # These defaults are not a wish to override a model that has other values.
        **{name: -1 if given(name) == usual else given(name) for name, usual in _YARN.items()},
        **({} if given("use_mmap") else {"use_mmap": False}),
        "lora": given("lora_path") or None,
        "split_mode": split if isinstance(split, str) else named("split_mode", split),
        "main_gpu": 0 if given("main_gpu") in (None, -1) else given("main_gpu"),
        "rpc": given("rpc_servers"),
        "offload_kqv": given("offload_kqv") is None or given("offload_kqv"),
        "kv_overrides": given("kv_overrides") or {},
        "swa_full": given("swa_full") or False,
    }


def passed_on(arguments: Mapping[str, Any], *own: str) -> dict[str, Any]:
    """A method's `locals()` without those that it handles itself, and with its `kwargs`."""
    rest = {name: value for name, value in arguments.items() if name not in ("self", *own)}
    extra: dict[str, Any] = rest.pop("kwargs", {})
    return rest | extra
