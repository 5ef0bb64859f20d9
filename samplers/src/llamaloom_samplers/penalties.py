"""Makes tokens that came up lately less likely."""

import functools
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage

_LARGEST = float(np.finfo(np.float32).max)


class Penalties(Sampler):
    order = 100

    repeat_penalty: float = Field(
        default=1.0, gt=0, description="Scale down the logits of recent tokens by this (1 = off)"
    )
    frequency_penalty: float = Field(
        default=0.0,
        ge=-100,
        le=100,
        description="Subtract this from a recent token's logit for each use (0 = off)",
    )
    presence_penalty: float = Field(
        default=0.0,
        ge=-100,
        le=100,
        description="Subtract this from a recent token's logit once (0 = off)",
    )
    repeat_last_n: int = Field(
        default=64,
        ge=-1,
        description="How many tokens count as recent, the prompt's included (0 = none, -1 = all)",
    )

    def start(self, context: SamplerContext) -> Stage | None:
        penalizes = self.repeat_penalty != 1 or self.frequency_penalty or self.presence_penalty
        if not penalizes or self.repeat_last_n == 0:
            return None
        return functools.partial(self._penalize, context.history)

    def _penalize(self, history: Sequence[int], candidates: Candidates) -> Candidates:
        if candidates.ranked:
            candidates = candidates.take(candidates.ids.argsort(), ranked=False)
        recent = history if self.repeat_last_n < 0 else history[-self.repeat_last_n :]
        tokens, counts = np.unique(np.array(recent, np.intp), return_counts=True)
        places = candidates.ids.searchsorted(tokens).clip(max=len(candidates.ids) - 1)
        alive = (candidates.ids[places] == tokens) & (candidates.logits[places] > -np.inf)
        places, counts = places[alive], counts[alive]

        values = candidates.logits[places].astype(np.float64)
        with np.errstate(over="ignore"):
            # Dividing a negative logit would make its token more likely.
            values = np.where(
                values > 0, values / self.repeat_penalty, values * self.repeat_penalty
            )
        values -= counts * self.frequency_penalty + self.presence_penalty
        logits = candidates.logits.copy()
        logits[places] = values.clip(-_LARGEST, _LARGEST)
        return Candidates(candidates.ids, logits)
