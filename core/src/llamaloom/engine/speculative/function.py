"""Draft tokens from a user's function, called as llama-cpp-python calls it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ...errors import InputError
from ...hookspecs import Draft, DraftBudget, Drafter, DraftKind, DraftRequest
from ...runtime.runner import check_tokens
from .drafter import SpeculatedRequest

_BY_INDEX = [DraftKind(("function", n), prior) for n, prior in enumerate((0.6, 0.7, 0.8, 0.85))]


class FunctionDrafter(Drafter):
    """A drafter whose function takes an array of the tokens so far, and returns draft tokens."""

    costly = True

    def __init__(self, function: Callable[..., Any], vocab_size: int) -> None:
        self._function, self._vocab_size = function, vocab_size

    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> Iterator[Draft]:
        for entry in cast(Sequence[SpeculatedRequest], requests):
            known = np.array(entry.request.vocabulary_tokens(), np.intc)
            tokens = self._checked(self._function(known))
            kinds = (_BY_INDEX[min(n, len(_BY_INDEX) - 1)] for n in range(entry.max_draft_tokens))
            yield list(zip(tokens, kinds, strict=False))

    def _checked(self, result: Any) -> list[int]:
        tokens = result.tolist() if isinstance(result, np.ndarray) else result
        if not isinstance(tokens, list | tuple):
            raise InputError(
                f"draft_model returned {result!r:.40}. Return a list or array of tokens."
            )
        try:
            check_tokens(tokens, self._vocab_size)
        except InputError as error:
            raise InputError(f"draft_model returned an invalid token. {error}") from None
        return list(map(int, tokens))
