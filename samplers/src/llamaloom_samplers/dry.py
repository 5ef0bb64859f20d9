"""DRY ("don't repeat yourself"): a penalty on the tokens that would carry a repetition on."""

import functools
import math

import numpy as np
from pydantic import Field, field_validator

from llamaloom.hookspecs import Candidates, Sampler, SamplerContext, Stage

from .adjusting import adjust

_MOST_LOG = 88  # Of a power that F32 holds.


class Dry(Sampler):
    order = 150
    aliases = ("d",)

    dry_multiplier: float = Field(
        default=0.0, ge=0, description="Subtract this from a token that would repeat (0 = off)"
    )
    dry_base: float = Field(
        default=1.75, ge=1, description="Each further token of the repetition multiplies it by this"
    )
    dry_allowed_length: int = Field(
        default=2, ge=1, description="A repetition of this many tokens is the longest that is free"
    )
    dry_penalty_last_n: int = Field(
        default=-1, ge=-1, description="How many tokens are searched (0 = none, -1 = all)"
    )
    dry_sequence_breakers: list[str] = Field(
        default=["\n", ":", '"', "*"],
        description="A text that no repetition runs across; `none` alone is no such text",
        json_schema_extra={"flags": ["--dry-sequence-breaker"]},
    )

    @field_validator("dry_sequence_breakers")
    @classmethod
    def _read_breakers(cls, texts: list[str]) -> list[str]:
        return [] if texts == ["none"] else [text for text in texts if text]

    def start(self, context: SamplerContext) -> Stage | None:
        if not (self.dry_multiplier and self.dry_penalty_last_n):
            return None
        breakers = [text.encode(errors="replace") for text in self.dry_sequence_breakers]
        return functools.partial(self._penalize, context, breakers)

    def _penalize(
        self, context: SamplerContext, breakers: list[bytes], candidates: Candidates
    ) -> Candidates:
        piece = functools.partial(context.tokenizer.piece, special=True)
        history = context.history[-max(self.dry_penalty_last_n, 0) :]
        steepest = _MOST_LOG / math.log(self.dry_base) if self.dry_base > 1 else 0
        longest = min(self.dry_allowed_length + int(steepest), len(history) - 1)
        recent = np.array(history, np.intp)

        # `ends` are the earlier places at which the last `length` tokens also ended.
        ends, lengths = np.arange(len(recent) - 1), np.zeros(len(recent), np.intp)
        tail, reach = b"", max(map(len, breakers), default=0)
        broken = longest
        for length in range(1, longest + 1):
            ends = ends[ends >= length - 1]
            ends = ends[recent[ends - (length - 1)] == recent[-length]]
            tail = piece(history[-length]) + tail[:reach]
            if any(breaker in tail for breaker in breakers):
                broken = self._unbroken([piece(t) for t in history[-length:]], breakers)
                break
            if not len(ends):
                break
            lengths[ends + 1] = length

        places = (lengths.clip(max=broken) >= self.dry_allowed_length).nonzero()[0]
        places = places[lengths[places].argsort()]  # So that each token keeps its longest.
        repeats = dict(zip(recent[places].tolist(), lengths[places].tolist(), strict=True))
        tokens = [t for t in repeats if not any(breaker in piece(t) for breaker in breakers)]
        if not tokens:
            return candidates
        powers = np.array([min(repeats[t], broken) for t in tokens]) - self.dry_allowed_length
        return adjust(
            candidates,
            np.array(tokens, np.intp),
            lambda logits, which: logits - self.dry_multiplier * self.dry_base ** powers[which],
        )

    @staticmethod
    def _unbroken(pieces: list[bytes], breakers: list[bytes]) -> int:
        """How many of the pieces start after the last breaker has ended."""
        text = b"".join(pieces)
        end = max(text.rfind(breaker) + len(breaker) for breaker in breakers if breaker in text)
        return int((np.cumsum([0, *map(len, pieces[:-1])]) >= end).sum())
