"""Draft tokens from a draft head: the model's own MTP layer, or EAGLE-3 and its like.

The model's steps keep the head's KV cache up to date, so drafting can pause and resume for free.
A draft step adds nothing to a sequence. It runs all the draft's tokens again, which costs little
beside reading the weights.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from ...errors import ContextOverflowError, InputError
from ...hookspecs import Draft, DraftBudget, DraftKind, DraftRequest
from ...runtime.base_runner import Cancelled
from ..batch_builder import make_batch
from ..requests.base import Floats
from .draft_model import EngineContext
from .drafter import SpeculatedRequest
from .greedy import GreedyDrafter, kinds_by_confidence

_RECENT, _COVERED = 128, 0.98
_SHARES = 1 / 4, 3 / 8, 1 / 2, 3 / 4
_SPECIAL = 0.99  # Control tokens come last, and seldom within an answer.


class HeadDrafter(GreedyDrafter):
    """A drafter that decodes greedily with the draft head that was loaded with the model."""

    reads_hidden_states, kinds = True, kinds_by_confidence("head")

    def __init__(self, context: EngineContext) -> None:
        super().__init__()
        self._runner = context.runner
        self._vocabulary = context.runner.definition.draft_vocabulary

    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Draft]:
        drafts: dict[DraftRequest, Draft] = {entry: [] for entry in requests}
        states = {one: [state] for one in requests if (state := one.hidden_state) is not None}
        self.seconds, first = 0.0, max(map(self._logits_needed, requests))

        def step(entries: list[DraftRequest]) -> Mapping[DraftRequest, Floats]:
            started = time.perf_counter()
            own = cast(list[SpeculatedRequest], entries)
            drafted = {one.running: [token for token, _ in drafts[one]] for one in own}
            batch, _ = make_batch(dict.fromkeys(drafted, 1), drafted, {})
            if len(batch.tokens) > self._runner.plan.max_batch_tokens:
                return {}
            hidden = np.array([state for entry in entries for state in states[entry]])
            logits, following = self._runner.draft(replace(batch, hidden=hidden), first=first)
            for entry, state in zip(entries, following, strict=True):
                states[entry].append(state)
            self._times.append(time.perf_counter() - started)
            self.seconds += self._step_seconds()
            return dict(zip(entries, logits, strict=True))

        # The KV cache may have no room, or have dropped the first token of a sliding window.
        with suppress(Cancelled, ContextOverflowError, InputError):
            self._decode(drafts, step(list(states)) if states else {}, budget, step)
        return list(drafts.values())

    def _logits_needed(self, request: DraftRequest) -> int:
        """How much of the vocabulary to draft from: a start that covers the request's recent text.

        The output matrix is most of a draft step's cost, and tokenizers number common tokens first.
        """
        size = self._runner.vocab_size
        recent = sorted(token for token in request.tokens[-_RECENT:] if token < _SPECIAL * size)
        if self._vocabulary is not None or not recent:
            return size
        rare = recent[int(_COVERED * len(recent))]
        return next((int(share * size) for share in _SHARES if rare < int(share * size)), size)

    def _likeliest(self, logits: Floats) -> tuple[int, DraftKind]:
        token, kind = super()._likeliest(logits)
        return token if self._vocabulary is None else int(self._vocabulary[token]), kind
