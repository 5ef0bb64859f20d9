"""Top-a sampling: the surer the model is, the fewer tokens stay."""

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage


class TopA(Sampler):
    order = 450

    top_a: float = Field(
        default=0,
        ge=0,
        le=1,
        description="Keep tokens above this times the square of the top probability",
    )

    def start(self, context: SamplerContext) -> Stage | None:
        def cut(candidates: Candidates) -> Candidates:
            shares = np.exp(candidates.logits - candidates.logits.max())
            shares /= shares.sum()
            kept = np.flatnonzero(shares >= self.top_a * shares.max() ** 2)
            return candidates.take(kept, ranked=candidates.ranked)

        return cut if self.top_a else None
