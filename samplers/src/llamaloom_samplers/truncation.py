"""Stages that drop the unlikely candidates. Each keeps the most likely one."""

import bisect
import math

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage, StandardStage

_LOWEST = float(np.finfo(np.float32).min)


class TopK(Sampler):
    order = 300
    aliases = ("k",)

    top_k: int = Field(default=40, description="Keep this many likeliest tokens (0 or less = all)")

    def start(self, context: SamplerContext) -> Stage | None:
        return self._truncate if self.top_k > 0 else None

    def standard(self, context: SamplerContext) -> StandardStage:
        return StandardStage("top_k", self.top_k)

    def likeliest_needed(self) -> int | None:
        return self.top_k

    def _truncate(self, candidates: Candidates) -> Candidates:
        if len(candidates.ids) <= self.top_k:
            return candidates
        return likeliest(candidates, self.top_k)


class TopP(Sampler):
    order = 400
    aliases = ("p", "nucleus")

    top_p: float = Field(
        default=0.95,
        ge=0,
        le=1,
        description="Keep the fewest tokens whose probabilities add up to this (1 = all)",
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return keeping_enough(self._truncate, context) if self.top_p < 1 else None

    def standard(self, context: SamplerContext) -> StandardStage | None:
        return StandardStage("top_p", self.top_p) if context.min_keep <= 1 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        if candidates.ranked:
            totals = candidates.running_totals()
            last = bisect.bisect_left(totals, self.top_p * totals[-1])
        else:
            probabilities = candidates.probabilities()
            # All that lie below this bound add up to less than 1 - p, so they need no sorting.
            likely = (probabilities >= (1 - self.top_p) / (2 * len(probabilities))).nonzero()[0]
            likely = likely[np.argsort(-candidates.logits[likely], kind="stable")]
            candidates = candidates.take(likely, ranked=True)
            last = int(probabilities[likely].cumsum().searchsorted(self.top_p))
        return candidates.take(slice(last + 1), ranked=True)


class MinP(Sampler):
    order = 500
    aliases = ("m",)

    min_p: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="Drop tokens less likely than this fraction of the likeliest (0 = none)",
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return keeping_enough(self._truncate, context) if self.min_p > 0 else None

    def standard(self, context: SamplerContext) -> StandardStage | None:
        return StandardStage("min_p", self.min_p) if context.min_keep <= 1 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits
        floor = candidates.largest() + math.log(self.min_p)
        if not candidates.ranked:
            return candidates.take((logits >= floor).nonzero()[0], ranked=False)
        count = bisect.bisect_right(range(len(logits)), -floor, key=lambda i: -logits.item(i))
        return candidates.take(slice(count), ranked=True)


def keeping_enough(truncate: Stage, context: SamplerContext) -> Stage:
    def truncate_less(candidates: Candidates) -> Candidates:
        kept = truncate(candidates)
        return (
            kept if len(kept.ids) >= context.min_keep else likeliest(candidates, context.min_keep)
        )

    return truncate_less if context.min_keep > 1 else truncate


def likeliest(candidates: Candidates, count: int) -> Candidates:
    """Up to so many, ranked."""
    if not candidates.ranked and len(candidates.ids) > count:
        floor = max(_floor_of_top(candidates.logits, count), _LOWEST)
        candidates = candidates.take((candidates.logits >= floor).nonzero()[0], ranked=False)
    return candidates.rank().take(slice(count), ranked=True)


def _floor_of_top(logits: NDArray[np.float32], k: int) -> float:
    """A value that at least `k` logits reach, and usually only a few more.

    Fold the logits into rows. If k columns have a maximum that reaches a value, k logits do.
    Maxima of columns take one vectorized pass, a fraction of the cost of a partition.
    """
    width = min(len(logits), max(1024, 8 * k))
    maxima = np.maximum.reduce(logits[: len(logits) // width * width].reshape(-1, width))
    maxima.partition(width - k)
    return float(maxima.item(width - k))
