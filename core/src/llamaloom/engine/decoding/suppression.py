"""The sampler stage that forbids the tokens in a model's `tokenizer.ggml.suppress_tokens`."""

from collections.abc import Iterable

import numpy as np

from ...hookspecs import Candidates, Sampler, SamplerContext, Stage, StandardStage, Tokenizer

_KEY = "suppress_tokens"


class SuppressTokens(Sampler):
    """A stage that bans tokens. As it is no plugin, no choice of samplers leaves it out."""

    order = 0

    def start(self, context: SamplerContext) -> Stage:
        suppressed = np.array(context.tokenizer.vocabulary.token_ids(_KEY), np.intp)

        def suppress(candidates: Candidates) -> Candidates:
            banned = np.isin(candidates.ids, suppressed)
            logits = np.where(banned, np.float32(-np.inf), candidates.logits)
            if logits.max() == -np.inf:
                return candidates.take(slice(0), ranked=False)
            return Candidates(candidates.ids, logits)

        return suppress

    def standard(self, context: SamplerContext) -> StandardStage:
        return StandardStage("ban", tokens=frozenset(context.tokenizer.vocabulary.token_ids(_KEY)))

    def most_lowered(self, context: SamplerContext) -> int:
        return len(context.tokenizer.vocabulary.token_ids(_KEY))


def with_suppression(tokenizer: Tokenizer, samplers: Iterable[Sampler]) -> list[Sampler]:
    """The same stages, after `SuppressTokens` if the model names any such tokens."""
    return [SuppressTokens(), *samplers] if tokenizer.vocabulary.token_ids(_KEY) else [*samplers]
