"""Stages that settle on one token, and the temperature that sharpens the draw."""

import bisect
import math

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage, StandardStage

_ADAPTIVE_WIDTH, _ADAPTIVE_SHARPNESS = 0.3, 10  # llama.cpp's.


class Greedy(Sampler):
    order = 200
    always = True

    greedy: bool = Field(default=False, description="Always choose the likeliest token")

    def start(self, context: SamplerContext) -> Stage | None:
        return _likeliest if self.greedy else None

    def standard(self, context: SamplerContext) -> StandardStage:
        return StandardStage("greedy")

    def likeliest_needed(self) -> int | None:
        return 1


class Temperature(Sampler):
    order = 600
    aliases = ("t", "temp")

    temperature: float = Field(
        default=0.8,
        description="Divide the logits by this: higher is more random (0 or less = greedy)",
        json_schema_extra={"flags": ["--temp"]},
    )
    dynatemp_range: float = Field(
        default=0.0,
        ge=0,
        description="Vary the temperature by this much each way, rising with the entropy (0 = off)",
    )
    dynatemp_exponent: float = Field(
        default=1.0,
        ge=0,
        description="The power of the entropy's share of the most that is possible",
        json_schema_extra={"flags": ["--dynatemp-exp"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        if self.dynatemp_range:
            return self._vary
        if self.temperature <= 0:
            return _likeliest
        return None if self.temperature == 1 else lambda given: _scale(given, self.temperature)

    def standard(self, context: SamplerContext) -> StandardStage | None:
        if self.dynatemp_range:
            return None
        return StandardStage("temperature" if self.temperature > 0 else "greedy", self.temperature)

    def likeliest_needed(self) -> int | None:
        return 1 if self.temperature <= 0 and not self.dynatemp_range else None

    def _vary(self, candidates: Candidates) -> Candidates:
        probabilities = candidates.probabilities()
        entropy = -float((possible := probabilities[probabilities > 0]) @ np.log(possible))
        most = math.log(max(2, int((candidates.logits > -np.inf).sum())))
        share = min(abs(entropy) / most, 1) ** self.dynatemp_exponent
        low = max(0, self.temperature - self.dynatemp_range)
        temperature = low + (min(self.temperature + self.dynatemp_range, 1e300) - low) * share
        return _scale(candidates, temperature) if temperature > 0 else _likeliest(candidates)


class AdaptiveP(Sampler):
    """It favours the tokens whose probability brings the recent average back to a target."""

    order = 800
    always = True

    adaptive_target: float = Field(
        default=-1.0, le=1, description="Prefer tokens of about this probability (under 0 = off)"
    )
    adaptive_decay: float = Field(
        default=0.9, ge=0, le=0.99, description="The weight of earlier tokens in that average"
    )

    def start(self, context: SamplerContext) -> Stage | None:
        average = self.adaptive_target

        def choose(candidates: Candidates) -> Candidates:
            nonlocal average
            probabilities = candidates.probabilities()
            aim = min(max(2 * self.adaptive_target - average, 0), 1)
            distances = np.abs(probabilities - aim) / _ADAPTIVE_WIDTH
            logits = (-_ADAPTIVE_SHARPNESS * distances**2 / (1 + distances)).astype(np.float32)
            logits[candidates.logits == -np.inf] = -np.inf
            index = _drawn(Candidates(candidates.ids, logits), context)
            average += (1 - self.adaptive_decay) * (probabilities.item(index) - average)
            return _only(candidates, index)

        return choose if self.adaptive_target >= 0 else None


class Draw(Sampler):
    order = 1000
    always = True

    def start(self, context: SamplerContext) -> Stage:
        return lambda candidates: _only(candidates, _drawn(candidates, context))

    def standard(self, context: SamplerContext) -> StandardStage:
        return StandardStage("draw")


def _drawn(candidates: Candidates, context: SamplerContext) -> int:
    totals = candidates.running_totals()
    # Searching from the right never lands on a candidate whose probability is 0.
    return bisect.bisect_right(totals, context.random.random() * totals[-1])


def _scale(candidates: Candidates, temperature: float) -> Candidates:
    logits = candidates.logits
    if (
        0.01 < temperature < 100
        and candidates.ranked
        and max(logits.item(0), -logits.item(-1)) < 1e4
    ):
        return Candidates(candidates.ids, logits / temperature, True)
    # With the largest logit moved to 0, a tiny temperature can overflow only to -inf.
    shifted = np.subtract(logits, candidates.largest(), dtype=np.float64)
    with np.errstate(over="ignore"):
        logits = (shifted / temperature).astype(np.float32)
    return Candidates(candidates.ids, logits, candidates.ranked)


def _likeliest(candidates: Candidates) -> Candidates:
    return _only(candidates, 0 if candidates.ranked else int(candidates.logits.argmax()))


def _only(candidates: Candidates, index: int) -> Candidates:
    return candidates.take(slice(index, index + 1), ranked=True)
