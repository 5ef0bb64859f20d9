"""Users' functions of (input_ids, scores), which change the scores or end an answer."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..engine.requests.base import Floats
from ..engine.requests.generation import Callbacks
from ..errors import InputError

Callback = Callable[[Any, Any], Any]
SomeCallbacks = Callback | Sequence[Callback] | None

output_length: ContextVar[int | None] = ContextVar("output_length", default=None)
"""While logits processors run in a completion, the number of tokens that it has so far."""


def make_callbacks(logits_processor: SomeCallbacks, stopping_criteria: SomeCallbacks) -> Callbacks:
    processors, criteria = _listed(logits_processor), _listed(stopping_criteria)

    def adjust(tokens: list[int], logits: Floats, answer_length: int | None) -> Floats:
        shape, sound = logits.shape, np.isfinite(logits.max())
        before = output_length.set(answer_length)
        try:
            for processor in processors:
                logits = np.asarray(processor(np.array(tokens, np.intc), logits), np.float32)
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
        return any(criterion(np.array(tokens, np.intc), logits) for criterion in criteria)

    return Callbacks(adjust if processors else None, should_stop if criteria else None)


def _listed(callbacks: SomeCallbacks) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, listed)):
        raise InputError(f"Expected a function or a list of them, not {callbacks!r:.40}.")
    return listed
