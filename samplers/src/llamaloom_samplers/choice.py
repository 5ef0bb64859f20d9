"""Stages that settle on one token, and the temperature that sharpens the draw."""

import bisect

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage


class Greedy(Sampler):
    order = 200

    greedy: bool = Field(default=False, description="Always choose the likeliest token")

    def start(self, context: SamplerContext) -> Stage | None:
        return _likeliest if self.greedy else None

    def likeliest_needed(self) -> int | None:
        return 1


class Temperature(Sampler):
    order = 600

    temperature: float = Field(
        default=0.8,
        description="Divide the logits by this: higher is more random (0 or less = greedy)",
        json_schema_extra={"flags": ["--temp"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        if self.temperature <= 0:
            return _likeliest
        return None if self.temperature == 1 else self._scale

    def likeliest_needed(self) -> int | None:
        return 1 if self.temperature <= 0 else None

    def _scale(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits
        ordinary = 0.01 < self.temperature < 100
        if ordinary and candidates.ranked and max(logits.item(0), -logits.item(-1)) < 1e4:
            return Candidates(candidates.ids, logits / self.temperature, True)
        # With the largest logit moved to 0, a tiny temperature can overflow only to -inf.
        shifted = np.subtract(logits, candidates.largest(), dtype=np.float64)
        with np.errstate(over="ignore"):
            logits = (shifted / self.temperature).astype(np.float32)
        return Candidates(candidates.ids, logits, candidates.ranked)


class Draw(Sampler):
    order = 1000

    def start(self, context: SamplerContext) -> Stage:
        def draw(candidates: Candidates) -> Candidates:
            totals = candidates.running_totals()
            # Searching from the right never lands on a candidate whose probability is 0.
            point = context.random.random() * totals[-1]
            return _only(candidates, bisect.bisect_right(totals, point))

        return draw


def _likeliest(candidates: Candidates) -> Candidates:
    return _only(candidates, 0 if candidates.ranked else int(candidates.logits.argmax()))


def _only(candidates: Candidates, index: int) -> Candidates:
    return candidates.take(slice(index, index + 1), ranked=True)
