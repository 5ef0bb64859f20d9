"""Prompt lookup: drafts from what followed the same tokens earlier in the sequence."""

import bisect
from collections.abc import Sequence

from llamaloom.hookspecs import Draft, DraftBudget, Drafter, DrafterContext, DraftKind, DraftRequest

_LENGTHS = (1, 2, 3, 4, 6, 9, 14, 24)
_PRIORS = (0.12, 0.3, 0.45, 0.6, 0.7, 0.8, 0.88, 0.94)
_LONGEST = _LENGTHS[-1]
_MATCHES = [DraftKind(("match", n), prior) for n, prior in zip(_LENGTHS, _PRIORS, strict=True)]
_BY_LENGTH = [_MATCHES[bisect.bisect(_LENGTHS, n) - 1] for n in range(_LONGEST + 1)]
_CHARACTERS = 0x110000


class ContextLookup(Drafter):
    """Prompt lookup decoding. The tokens are kept as a string, so that C does the searching."""

    def __init__(self, context: DrafterContext) -> None:
        self._texts: dict[DraftRequest, str] = {}

    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Draft]:
        return [self._continue(request, budget.min_chance) for request in requests]

    def release(self, request: DraftRequest) -> None:
        self._texts.pop(request, None)

    def _continue(self, request: DraftRequest, min_chance: float) -> Draft:
        tokens, text = request.tokens, self._texts.get(request, "")
        text += "".join([chr(token % _CHARACTERS) for token in tokens[len(text) :]])
        self._texts[request] = text
        end, length = longest_match(text)
        draft: Draft = []
        chance = 1.0
        while length and len(draft) < request.max_draft_tokens and chance >= min_chance:
            kind = _BY_LENGTH[min(length + len(draft), _LONGEST)]
            draft.append((tokens[end + len(draft) % (len(tokens) - end)], kind))
            chance *= request.acceptance_rate(kind)
        return draft


def longest_match(text: str) -> tuple[int, int]:
    """The end and length of the longest earlier copy of the text's ending. Of equals, the last."""
    end, length, before = 0, 0, len(text) - 1
    while length < _LONGEST and (start := text.rfind(text[-length - 1 :], 0, before)) >= 0:
        end = before = start + (length := length + 1)
        while length < min(end, _LONGEST) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
