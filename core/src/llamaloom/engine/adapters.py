"""Which of a model's adapters a request uses."""

import hashlib
import os
from collections.abc import Mapping, Sequence

from ..errors import InputError
from ..runtime.adapters import Adapter

Scales = tuple[float, ...]
"""One for each adapter."""


def select(adapters: Sequence[Adapter], chosen: Mapping[int | str, float]) -> Scales:
    """Each is named by its index, its path, or its file's name with or without the suffix."""
    scales = [0.0] * len(adapters)
    for name, scale in chosen.items():
        found = [index for index, one in enumerate(adapters) if _goes_by(name, index, one)]
        if len(found) != 1:
            known = ", ".join(f"{index} ({one.path.name})" for index, one in enumerate(adapters))
            raise InputError(
                f"There {'are several adapters' if found else 'is no adapter'} {name!r:.80}. "
                + (f"Use one of {known}." if known else "Load one with the model (--lora).")
            )
        scales[found[0]] = scale + 0.0  # Minus zero is zero.
    return tuple(scales)


def identity_with(identity: str, adapters: Sequence[Adapter], scales: Scales) -> str:
    """An adapter that is off leaves the model as it is, and its states too."""
    used = [(one.digest, scale) for one, scale in zip(adapters, scales, strict=True) if scale]
    return hashlib.sha256(repr((identity, used)).encode()).hexdigest() if used else identity


def _goes_by(name: int | str, index: int, adapter: Adapter) -> bool:
    path = adapter.path
    return name in (index, str(index), path.name, path.stem) or (
        isinstance(name, str) and os.path.abspath(name) == os.path.abspath(path)
    )
