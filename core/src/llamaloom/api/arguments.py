"""Translates llama-cpp-python's arguments, and refuses by name those that do nothing here yet."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..engine.generation import Callbacks, Logits
from ..errors import InputError, UnsupportedError

# Each with the values at which it asks for nothing.
PENDING_LOAD_ARGUMENTS: Mapping[str, tuple[object, ...]] = {
    "split_mode": (1,),
    "main_gpu": (0,),
    "tensor_split": (None,),
    "pooling_type": (-1,),
    "logits_all": (False,),
    "embedding": (False,),
    "offload_kqv": (True,),
    "op_offload": (None,),
    "swa_full": (None,),
    "lora_base": (None,),
    "lora_scale": (1.0,),
    "lora_path": (None,),
    "numa": (False,),
    "chat_format": (None,),
    "chat_handler": (None,),
    "draft_model": (None,),
    "tokenizer": (None,),
    "f16_kv": (True,),
    "spm_infill": (False,),
}
PENDING_COMPLETION_ARGUMENTS: Mapping[str, tuple[object, ...]] = {
    "suffix": (None,),
    "typical_p": (1.0,),
    "logprobs": (None,),
    "tfs_z": (1.0,),
    "mirostat_mode": (0,),
    "mirostat_tau": (5.0,),
    "mirostat_eta": (0.1,),
    "grammar": (None,),
    "logit_bias": (None, {}),
}

_ROPE_SCALING = {None: None, -1: None, 0: "none", 1: "linear", 2: "yarn"}
_CACHE_TYPES = {None: "f16", 1: "f16", 2: "q4_0", 8: "q8_0"}

Callback = Callable[[Any, Any], Any]


def without_pending(
    arguments: Mapping[str, Any], pending: Mapping[str, tuple[object, ...]]
) -> dict[str, Any]:
    asked = [
        name
        for name, value in arguments.items()
        if name in pending and (isinstance(value, np.ndarray) or value not in pending[name])
    ]
    if asked:
        settings = ", ".join(f"{name}={arguments[name]!r:.40}" for name in asked)
        raise UnsupportedError(f"{settings}: not supported yet. Leave it at its default.")
    return {name: value for name, value in arguments.items() if name not in pending}


def rope_scaling_name(number: int | None) -> str | None:
    if number not in _ROPE_SCALING:
        raise UnsupportedError(
            f"rope_scaling_type={number!r} is not supported. "
            "Use -1 (the model's), 0 (none), 1 (linear) or 2 (YaRN)."
        )
    return _ROPE_SCALING[number]


def cache_type_name(argument: str, number: int | None) -> str:
    if not isinstance(number, int | None) or number not in _CACHE_TYPES:
        raise UnsupportedError(
            f"{argument}={number!r} is not supported. Use 1 (F16), 8 (Q8_0) or 2 (Q4_0)."
        )
    return _CACHE_TYPES[number]


def as_text(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        raise InputError(f"Expected a str or bytes, not {text!r:.40}.")
    return text


def make_callbacks(
    logits_processor: Callback | Sequence[Callback] | None,
    stopping_criteria: Callback | Sequence[Callback] | None,
) -> Callbacks:
    """Each is one function of (input_ids, scores), or a list of them."""
    processors, criteria = _listed(logits_processor), _listed(stopping_criteria)

    def adjust(tokens: list[int], logits: Logits) -> Logits:
        shape = logits.shape
        for processor in processors:
            logits = np.asarray(processor(np.array(tokens, np.intc), logits), np.float32)
            if logits.shape != shape:
                raise InputError(
                    f"The logits processor {processor!r} returned the shape {logits.shape}. "
                    f"Return one score for each of the {shape[0]} tokens."
                )
        return logits

    def should_stop(tokens: list[int], logits: Logits) -> bool:
        return any(criterion(np.array(tokens, np.intc), logits) for criterion in criteria)

    return Callbacks(adjust if processors else None, should_stop if criteria else None)


def _listed(callbacks: Callback | Sequence[Callback] | None) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, listed)):
        raise InputError(f"Expected a function or a list of them, not {callbacks!r:.40}.")
    return [callbacks] if callable(callbacks) else listed
