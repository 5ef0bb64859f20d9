"""Holds an answer to some choices, each in the tokens that the tokenizer gives it.

A grammar would take any tokens that spell one. A model that means "neutral" and starts with "n"
would then get "negative", although it finds "positive" likelier.
"""

import re
from collections.abc import Sequence

import numpy as np

from llamaloom.hookspecs import Candidates, Guide, SamplerContext, Tokenizer


def usual_tokens(choices: Sequence[str], tokenizer: Tokenizer) -> list[list[int]] | None:
    """None if those of some choice do not spell it, or none could end it."""
    if not tokenizer.end_tokens or any(re.search("[\ud800-\udfff]", one) for one in choices):
        return None
    spelled = [tokenizer.encode_exactly(choice) for choice in choices]
    texts = [b"".join(map(tokenizer.piece, tokens)).decode(errors="replace") for tokens in spelled]
    return spelled if texts == list(choices) else None


class Chooser(Guide):
    def __init__(self, context: SamplerContext, choices: list[list[int]]) -> None:
        self._choices, self._history = choices, context.history
        self._start, self._ends = len(context.history), sorted(context.tokenizer.end_tokens)

    def __call__(self, candidates: Candidates) -> Candidates:
        if forced := self.forced():
            return Candidates(np.array(forced[:1], np.intp), np.zeros(1, np.float32), True)
        tokens = [token for rest in self._rests() for token in rest[:1] or self._ends]
        allowed = np.isin(candidates.ids, tokens) & (candidates.logits > -np.inf)
        if not allowed.any() and [] in self._rests():
            return Candidates(np.array(self._ends[:1], np.intp), np.zeros(1, np.float32), True)
        return candidates.take(allowed.nonzero()[0], ranked=candidates.ranked)

    def forced(self) -> list[int]:
        if not any(rests := self._rests()):
            return self._ends[:1]
        forced = []
        for tokens in zip(*rests, strict=False):
            if len(set(tokens)) > 1:
                break
            forced.append(tokens[0])
        return forced

    def _rests(self) -> list[list[int]]:
        said = list(self._history[self._start :])
        if rests := [one[len(said) :] for one in self._choices if one[: len(said)] == said]:
            return rests
        self._start = len(
            self._history
        )  # A caller who feeds the tokens has gone on to another text.
        return self._choices
