"""Static n-gram lookup: drafts from what followed the same tokens in a corpus."""

from collections.abc import Sequence

from ...hookspecs import Draft, DraftBudget, Drafter, DrafterContext, DraftKind, DraftRequest
from ...modelfile.ngrams import read_ngrams

_SHARES = [DraftKind(("corpus", tenths), 0.07 * tenths + 0.02) for tenths in range(10)]


class CorpusLookup(Drafter):
    """A drafter that follows a table of the commonest token after each pair."""

    argument = "FILE"

    def __init__(self, context: DrafterContext) -> None:
        self._table = read_ngrams(str(context.argument), vocab_size=context.vocab_size)

    def propose(self, requests: Sequence[DraftRequest], budget: DraftBudget) -> list[Draft]:
        return [self._continue(request, budget.min_chance) for request in requests]

    def _continue(self, request: DraftRequest, min_chance: float) -> Draft:
        draft: Draft = []
        before, last = [-1, *request.tokens[-2:]][-2:]
        chance = 1.0
        while len(draft) < request.max_draft_tokens and chance >= min_chance:
            if not (found := self._table.get((before, last))):
                break
            before, (last, count, total) = last, found
            draft.append((last, kind := _SHARES[10 * count // (total + 1)]))
            chance *= request.acceptance_rate(kind)
        return draft
