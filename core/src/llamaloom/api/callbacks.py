"""Users' functions of (input_ids, scores), which change the scores or end an answer."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..engine.requests.base import Floats
from ..engine.requests.generation_params import Callbacks
from ..errors import InputError

Callback = Callable[[Any, Any], Any]
SomeCallbacks = Callback | Sequence[Callback] | None

output_length: ContextVar[int | None] = ContextVar("output_length", default=None)
"""While logits processors run in a completion, the number of tokens that it has so far."""


class TokenArrays:
    """Makes a new array of a list of tokens. If that has only grown, the rest is not converted."""

    def __init__(self) -> None:
        self._known, self._array = list[int](), array("i")

    def __call__(self, tokens: list[int]) -> NDArray[np.intc]:
        self._known += (new := tokens[len(self._known) :])
        self._array.extend(new)
        if self._known != tokens:
            self._known, self._array = tokens.copy(), array("i", tokens)
        return np.array(self._array, np.intc)


def make_callbacks(
    logits_processor: SomeCallbacks,
    stopping_criteria: SomeCallbacks,
    arrays: TokenArrays | None = None,
) -> Callbacks:
    as_array = arrays or TokenArrays()
    processors, criteria = _listed(logits_processor), _listed(stopping_criteria)

    def adjust(tokens: list[int], logits: Floats, answer_length: int | None) -> Floats:
        shape, sound = logits.shape, np.isfinite(logits.max())
        before = output_length.set(answer_length)
        try:
            for processor in processors:
                logits = np.asarray(processor(as_array(tokens), logits), np.float32)
                if logits.shape != shape:
                    raise InputError(
                        f"The logits processor {processor!r} returned the shape {logits.shape}. "
                        f"Return one score for each of the {shape[0]} tokens."
                    )
        finally:
            output_length.reset(before)
        if sound and not np.isfinite(best := logits.max()):
            raise InputError(f"A logits processor made the best score {best}. Leave it finite.")
        return logits

    def should_stop(tokens: list[int], logits: Floats) -> bool:
        return any(criterion(as_array(tokens), logits) for criterion in criteria)

    return Callbacks(adjust if processors else None, should_stop if criteria else None)


def _listed(callbacks: SomeCallbacks) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, listed)):
        raise InputError(f"Expected a function or a list of them, not {callbacks!r:.40}.")
    return listed
