"""The choice of LoRA adapters for a request."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..errors import InputError
from ..runtime.lora import Adapter
from .state.format import StateIdentity

Scales = tuple[float, ...]
"""One scale for each LoRA adapter."""


def select(adapters: Sequence[Adapter], chosen: Mapping[int | str, float]) -> Scales:
    """Turn a choice of adapters, each by its index, path or file name, into scales."""
    scales = [0.0] * len(adapters)
    for name, scale in chosen.items():
        found = [index for index, one in enumerate(adapters) if _is_named(name, index, one)]
        if len(found) != 1:
            known = ", ".join(f"{index} ({one.path.name})" for index, one in enumerate(adapters))
            raise InputError(
                f"There {'are several adapters' if found else 'is no adapter'} {name!r:.80}. "
                + (f"Use one of {known}." if known else "Load one with the model (--lora).")
            )
        scales[found[0]] = scale + 0.0  # Minus zero is zero.
    return tuple(scales)


def identity_with(
    identity: StateIdentity, adapters: Sequence[Adapter], scales: Scales
) -> StateIdentity:
    """The model's identity with these adapters. One with the scale 0 does not change it."""
    if not (used := [(one, scale) for one, scale in zip(adapters, scales, strict=True) if scale]):
        return identity
    return replace(
        identity,
        model=_digest(identity.model, [(one.digest, scale) for one, scale in used]),
        weights=_digest(identity.weights, [one.weights.hexdigest() for one, _ in used]),
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _is_named(name: int | str, index: int, adapter: Adapter) -> bool:
    path = adapter.path
    return name in (index, str(index), path.name, path.stem) or (
        isinstance(name, str) and os.path.abspath(name) == os.path.abspath(path)
    )
