"""The base of drafters that decode greedily with a network, one step for each draft token."""

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from ...hookspecs import Draft, DraftBudget, Drafter, DraftKind, DraftRequest
from ..requests.base import Floats


def kinds_by_confidence(name: str) -> list[DraftKind]:
    """A kind for each tenth of the drafter's own probability."""
    return [DraftKind((name, tenths), 0.25 + 0.07 * tenths) for tenths in range(11)]


class GreedyDrafter(Drafter):
    """Lengthens each draft for as long as a further token is expected to pay for its step."""

    costly = True
    kinds: ClassVar[list[DraftKind]]
    seconds: float

    def __init__(self) -> None:
        self._times: deque[float] = deque(maxlen=15)  # Of the latest steps of few tokens.

    def _decode(
        self,
        drafts: Mapping[DraftRequest, Draft],
        rows: Mapping[DraftRequest, Floats],
        budget: DraftBudget,
        step: Callable[[list[DraftRequest]], Mapping[DraftRequest, Floats]],
    ) -> None:
        """Add to `drafts` from the logits in `rows`, and then from those that `step` gives."""
        chances, count, drafting = dict.fromkeys(rows, 1.0), 0, 0.0
        tokens = budget.step_seconds(0) / budget.token_seconds  # One for each request.
        while rows:
            further = {}
            for entry, logits in rows.items():
                drafts[entry].append(drafted := self._likeliest(logits))
                chances[entry] *= (chance := entry.acceptance_rate(drafted[1]))
                tokens += chances[entry]
                if len(drafts[entry]) < entry.max_draft_tokens:  # About as confident as its last.
                    typical = (chance + entry.acceptance_rate(self.kinds[7])) / 2
                    further[entry] = chances[entry] * typical
            count, drafting = count + len(rows), drafting + self._step_seconds()
            # A further token must come quicker than those so far, with its share of both steps.
            verifying = budget.step_seconds(count)
            more = self._step_seconds() + budget.step_seconds(count + len(rows)) - verifying
            needed = more / len(rows) * tokens / (drafting + verifying)
            going = [e for e, chance in further.items() if chance > max(needed, budget.min_chance)]
            rows = step(going) if going else {}

    def _step_seconds(self) -> float:
        return statistics.median_low(self._times) if self._times else 0.0

    def _likeliest(self, logits: Floats) -> tuple[int, DraftKind]:
        token = int(logits.argmax())
        if not math.isfinite(peak := logits.item(token)):
            return token, self.kinds[0]
        near = logits[logits > peak - 8]
        return token, self.kinds[int(0.2 + 10 / max(1, np.exp(near - peak).sum()))]
