"""Stages that drop candidates by the shape of the whole distribution."""

import functools

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage

from .truncation import keeping_enough


class TopNSigma(Sampler):
    order = 250
    aliases = ("s",)

    top_n_sigma: float = Field(
        default=-1.0,
        description="Keep the logits within so many deviations of the largest (0 or less = all)",
        json_schema_extra={"flags": ["--top-nsigma"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return self._truncate if self.top_n_sigma > 0 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        logits = candidates.logits.astype(np.float64)
        floor = candidates.largest() - self.top_n_sigma * float(logits[logits > -np.inf].std())
        return candidates.take((logits >= floor).nonzero()[0], ranked=candidates.ranked)


class TailFree(Sampler):
    order = 330
    aliases = ("f", "tfs", "tfs_z")

    tfs_z: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keep the tokens that have this share of the curve's bending (1 = all)",
        json_schema_extra={"flags": ["--tfs"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return keeping_enough(self._truncate, context) if self.tfs_z < 1 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        candidates = candidates.rank()
        bending = np.abs(np.diff(candidates.probabilities(), 2)).cumsum()
        if len(bending) == 0 or bending[-1] == 0:
            return candidates
        within = int(bending.searchsorted(self.tfs_z * bending[-1], side="right"))
        return candidates.take(slice(max(within, 1)), ranked=True)


class Typical(Sampler):
    order = 360
    aliases = ("y", "typ_p", "typ", "typical_p")

    typical_p: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keep this much probability, of the tokens nearest the entropy (1 = all)",
        json_schema_extra={"flags": ["--typical"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return functools.partial(self._truncate, context.min_keep) if self.typical_p < 1 else None

    def _truncate(self, fewest: int, candidates: Candidates) -> Candidates:
        probabilities = candidates.probabilities()
        possible = probabilities.nonzero()[0]
        probabilities = probabilities[possible]
        surprises = -np.log(probabilities)
        order = np.abs(surprises - (probabilities * surprises).sum()).argsort(kind="stable")
        last = int(probabilities[order].cumsum().searchsorted(self.typical_p))
        return candidates.take(
            np.sort(possible[order[: max(last + 1, fewest)]]), ranked=candidates.ranked
        )


class ExcludeTop(Sampler):
    """XTC."""

    order = 550
    aliases = ("x",)

    xtc_probability: float = Field(
        default=0.0, ge=0, le=1, description="How often the likely tokens are dropped (0 = never)"
    )
    xtc_threshold: float = Field(
        default=0.1,
        ge=0,
        le=1,
        description="Of the tokens that are this likely, only the least likely then stays",
    )

    def start(self, context: SamplerContext) -> Stage | None:
        def exclude(candidates: Candidates) -> Candidates:
            if context.random.random() >= self.xtc_probability:
                return candidates
            probabilities = candidates.probabilities()
            kept = (probabilities < self.xtc_threshold) | (probabilities == 0)
            likely = (~kept).nonzero()[0][::-1]
            if 1 < len(likely) <= len(kept) + 1 - context.min_keep:
                kept[likely[probabilities[likely].argmin()]] = True
                return candidates.take(kept.nonzero()[0], ranked=candidates.ranked)
            return candidates

        return exclude if self.xtc_probability and self.xtc_threshold <= 0.5 else None
