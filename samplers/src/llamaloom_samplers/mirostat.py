"""Mirostat (Basu et al., 2020): a truncation that steers the text's surprise towards a target."""

import math

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage

_FITTED = 100  # The tokens from which version 1 estimates Zipf's exponent.


class Mirostat(Sampler):
    order = 700
    always = True

    mirostat_mode: int = Field(
        default=0,
        ge=0,
        le=2,
        description="Mirostat's version, which replaces top-k, top-p and their like (0 = off)",
        json_schema_extra={"flags": ["--mirostat"]},
    )
    mirostat_tau: float = Field(
        default=5.0,
        ge=0,
        le=100,
        description="Mirostat's target surprise, in bits",
        json_schema_extra={"flags": ["--mirostat-ent"]},
    )
    mirostat_eta: float = Field(
        default=0.1,
        ge=0,
        le=100,
        description="Mirostat's learning rate",
        json_schema_extra={"flags": ["--mirostat-lr"]},
    )

    def replaces(self) -> range:
        return range(250, 600) if self.mirostat_mode else range(0)

    def start(self, context: SamplerContext) -> Stage | None:
        limit = 2 * self.mirostat_tau

        def draw(candidates: Candidates) -> Candidates:
            nonlocal limit
            candidates = candidates.rank()
            probabilities = candidates.probabilities()
            probabilities = probabilities[probabilities > 0]
            if self.mirostat_mode == 1:
                count = _zipf_count(probabilities, limit, len(context.tokenizer.vocabulary.tokens))
            else:
                count = int((-np.log2(probabilities) <= limit).sum())
            kept = probabilities[: max(count, 1)]
            index = int(context.random.choice(len(kept), p=(kept := kept / kept.sum())))
            limit -= self.mirostat_eta * (-math.log2(kept[index]) - self.mirostat_tau)
            return candidates.take(slice(index, index + 1), ranked=True)

        return draw if self.mirostat_mode else None


def _zipf_count(probabilities: NDArray[np.float64], limit: float, vocabulary: int) -> int:
    drops = -np.diff(np.log(probabilities[:_FITTED]))
    steps = np.diff(np.log(np.arange(1, len(drops) + 2)))
    with np.errstate(all="ignore"):
        exponent = (drops * steps).sum() / (steps * steps).sum()
        scale = (exponent - 1) / (1 - vocabulary ** (1 - exponent))
        count = (scale * np.exp2(limit)) ** (1 / exponent)
    return int(count) if count < len(probabilities) else len(probabilities)
