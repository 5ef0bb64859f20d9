"""llama-cpp-python's classes of logits processors and stopping criteria."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..api.callbacks import Callback, output_length


class LogitsProcessor:
    """A callback that returns the scores to sample from. Any function of this form will do."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return scores


class StoppingCriteria:
    """A callback that returns whether the last of `input_ids` ends the completion."""

    def __call__(self, input_ids: Any, scores: Any) -> bool:
        return False


class LogitsProcessorList(list[Callback]):
    """Logits processors that are applied in order."""

    def __init__(self, processors: Iterable[Callback] = ()) -> None:
        super().__init__(processors)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteriaList(list[Callback]):
    """Stopping criteria, of which any one ends the completion."""

    def __init__(self, criteria: Iterable[Callback] = ()) -> None:
        super().__init__(criteria)

    def __call__(self, input_ids: Any, scores: Any) -> bool:
        return any(criterion(input_ids, scores) for criterion in self)


class MinTokensLogitsProcessor(LogitsProcessor):
    """Forbids a token until the answer has `min_tokens`.

    Outside a completion, the answer starts with the first call that does not continue the last.
    """

    def __init__(self, min_tokens: int, eos_token_id: int) -> None:
        self.min_tokens, self.eos_token_id = min_tokens, eos_token_id
        self._prompt_length = 0
        self._seen: list[int] | None = None

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if (length := output_length.get()) is None:
            if (ids := list(input_ids))[:-1] != self._seen:
                self._prompt_length = len(ids)
            self._seen, length = ids, len(ids) - self._prompt_length
        if length < self.min_tokens:
            scores[self.eos_token_id] = -np.inf
        return scores
