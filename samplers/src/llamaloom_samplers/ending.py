"""Stages that keep an answer from ending."""

import numpy as np
from pydantic import Field

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage, StandardStage

from .adjusting import forbid


class _Postponing(Sampler):
    always = True

    def most_lowered(self, context: SamplerContext) -> int | None:
        return len(context.tokenizer.end_tokens)

    def _until(self, length: float, context: SamplerContext) -> Stage:
        ends = np.array(sorted(context.tokenizer.end_tokens), np.intp)

        def postpone(candidates: Candidates) -> Candidates:
            return forbid(candidates, ends) if len(context.history) < length else candidates

        return postpone


class MinLength(_Postponing):
    order = 60

    min_tokens: int = Field(default=0, ge=0, description="Do not end before this many tokens")

    def start(self, context: SamplerContext) -> Stage | None:
        length = len(context.history) + self.min_tokens
        return self._until(length, context) if self.min_tokens else None


class IgnoreEnd(_Postponing):
    order = 70

    ignore_eos: bool = Field(default=False, description="Never choose a token that ends the answer")

    def start(self, context: SamplerContext) -> Stage | None:
        return self._until(np.inf, context) if self.ignore_eos else None

    def standard(self, context: SamplerContext) -> StandardStage:
        return StandardStage("ban", tokens=frozenset(context.tokenizer.end_tokens))
