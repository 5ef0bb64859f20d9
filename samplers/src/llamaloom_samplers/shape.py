"""Stages that drop candidates by the shape of the whole distribution."""

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage


class TailFree(Sampler):
    order = 330

    tfs_z: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keep the tokens that have this share of the curve's bending (1 = all)",
        json_schema_extra={"flags": ["--tfs"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return self._truncate if self.tfs_z < 1 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        candidates = candidates.rank()
        bending = np.abs(np.diff(candidates.probabilities(), 2)).cumsum()
        if len(bending) == 0 or bending[-1] == 0:
            return candidates
        within = int(bending.searchsorted(self.tfs_z * bending[-1], side="right"))
        return candidates.take(slice(max(within, 1)), ranked=True)


class Typical(Sampler):
    order = 360

    typical_p: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keep this much probability, of the tokens nearest the entropy (1 = all)",
        json_schema_extra={"flags": ["--typical"]},
    )

    def start(self, context: SamplerContext) -> Stage | None:
        return self._truncate if self.typical_p < 1 else None

    def _truncate(self, candidates: Candidates) -> Candidates:
        probabilities = candidates.probabilities()
        possible = probabilities.nonzero()[0]
        probabilities = probabilities[possible]
        surprises = -np.log(probabilities)
        order = np.abs(surprises - (probabilities * surprises).sum()).argsort(kind="stable")
        last = int(probabilities[order].cumsum().searchsorted(self.typical_p))
        return candidates.take(np.sort(possible[order[: last + 1]]), ranked=candidates.ranked)
