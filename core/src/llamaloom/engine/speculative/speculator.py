"""Decides for each step which draft tokens are worth verifying."""

import itertools
import operator
from collections.abc import Mapping, Sequence

from ...hookspecs import Draft, DraftBudget
from ...runtime.hidden_states import HiddenStates
from ..running_sequence import RunningSequence
from .cost_model import StepCostModel
from .drafter import AcceptanceRate, CheckedDrafter, SpeculatedRequest

_MIN_GAIN = 1.03
_SURE = 0.75  # With a free draft that starts so well, a costly one is not asked for.
_MAX_BEHIND = 8  # A step in which a request has more tokens to run gets no drafts.
_FIRST_REST, _MAX_REST = 4, 128
_MAX_STREAK = 64
_Chosen = dict[SpeculatedRequest, tuple[list[float], Draft]]  # With the chance of each token.


class Speculator:
    """Chooses among drafts. Free drafters always run, and costly ones only while they pay."""

    def __init__(
        self, drafters: Sequence[CheckedDrafter], hidden_states: HiddenStates, *, max_tokens: int
    ) -> None:
        self._free = [drafter for drafter in drafters if not drafter.costly]
        self._costly = [drafter for drafter in drafters if drafter.costly]
        self.max_tokens, self._hidden_states = max_tokens, hidden_states
        self.costs, self._acceptance = StepCostModel(), AcceptanceRate()
        self._entries: dict[RunningSequence, SpeculatedRequest] = {}
        self._gain, self._rest, self._resting = 0.2, _FIRST_REST, 0
        self._streak, self._allowed = 0, 2

    def propose(
        self, scheduled: Mapping[RunningSequence, int], room: int
    ) -> dict[RunningSequence, list[int]]:
        """Choose each request's draft tokens, `room` at most. A step with a prefill gets none."""
        rows, costs, entries = sum(scheduled.values()), self.costs, {}
        for running, count in scheduled.items():
            if count != running.left or count > _MAX_BEHIND:
                return {}
            limit = min(running.request.max_draft_tokens(), self.max_tokens, room)
            if limit > 0:
                entries[running] = self._draft_request(running, limit)
        if not entries or not costs.level:
            return {}
        if self._streak >= self._allowed:  # Only a step without drafts shows what they save.
            self._streak, self._allowed = 0, min(self._allowed + 2, _MAX_STREAK)
            return {}
        plain = costs.of(rows)
        token = plain / len(scheduled)
        min_chance = max(0.02, (costs.of(rows + 1) - plain) / token)
        budget = DraftBudget(
            min_chance, token * costs.level, lambda count: costs.of(rows + count) * costs.level
        )

        chosen: _Chosen = dict.fromkeys(entries.values(), ([], []))
        for drafter in self._free:
            self._consider(chosen, list(chosen), drafter.propose(list(chosen), budget))
        unsure = [
            entry for entry, (chances, _) in chosen.items() if not chances or chances[0] < _SURE
        ]
        self._resting = max(0, self._resting - 1)
        if not (self._costly and unsure) or self._resting:
            counts, _ = self._best(chosen, rows, len(scheduled), room)
        else:
            _, before = self._best(chosen, rows, len(scheduled), room)
            for drafter in self._costly:
                self._consider(chosen, unsure, drafter.propose(unsure, budget))
            drafting = sum(drafter.seconds for drafter in self._costly) / costs.level
            counts, (tokens, cost) = self._best(chosen, rows, len(scheduled), room, drafting)
            self._judge(tokens * before[1] / before[0], cost)
        self._streak = self._streak + 1 if counts else 0
        return {
            running: [token for token, _ in chosen[entry][1][: counts[entry]]]
            for running, entry in entries.items()
            if entry in counts
        }

    def release(self, running: RunningSequence) -> None:
        if entry := self._entries.pop(running, None):
            for drafter in *self._free, *self._costly:
                drafter.release(entry)

    def _draft_request(self, running: RunningSequence, max_tokens: int) -> SpeculatedRequest:
        """Prepare a request, and learn acceptance rates from its last drafts, verified or not."""
        if (entry := self._entries.get(running)) is None:
            entry = self._entries[running] = SpeculatedRequest(
                running, AcceptanceRate(self._acceptance), self._hidden_states
            )
        came = entry.request.tokens[entry.drafted_at :] if entry.drafts else []
        for draft in entry.drafts:
            for (token, kind), actual in zip(draft, came, strict=False):
                entry.acceptance.note(kind, token == actual)
                if token != actual:
                    break
        entry.max_draft_tokens, entry.drafts = max_tokens, []
        entry.drafted_at = len(entry.request.tokens)
        return entry

    def _consider(
        self, chosen: _Chosen, entries: list[SpeculatedRequest], drafts: list[Draft]
    ) -> None:
        """Keep for each request the draft that is expected to have most tokens accepted."""
        for entry, draft in zip(entries, drafts, strict=True):
            if draft:
                entry.drafts.append(draft)
                each = [entry.acceptance.of(kind) for _, kind in draft]
                chances = list(itertools.accumulate(each, operator.mul))
                if sum(chances) > sum(chosen[entry][0]):
                    chosen[entry] = chances, draft

    def _best(
        self, chosen: _Chosen, rows: int, requests: int, room: int, drafting: float = 0
    ) -> tuple[dict[SpeculatedRequest, int], tuple[float, float]]:
        """The draft lengths that give most tokens for the time, with those tokens and the cost.

        The cost of `drafting` is spent, but verifying must beat a plain step even without it.
        """
        ranked = [(chance, entry) for entry, (chances, _) in chosen.items() for chance in chances]
        ranked.sort(key=operator.itemgetter(0), reverse=True)
        tokens, taken, best = float(requests), 0, (float(requests), drafting + self.costs.of(rows))
        rate, floor = 0.0, _MIN_GAIN * requests / self.costs.of(rows)
        for count, (chance, _) in enumerate(ranked[:room], 1):
            tokens, cost = tokens + chance, drafting + self.costs.of(rows + count)
            if tokens / cost > rate and tokens / (cost - drafting) > floor:
                rate, taken, best = tokens / cost, count, (tokens, cost)
        counts: dict[SpeculatedRequest, int] = {}
        for _, entry in ranked[:taken]:
            counts[entry] = counts.get(entry, 0) + 1
        return counts, best

    def _judge(self, worth: float, spent: float) -> None:
        """Rest the costly drafters if their tokens are `worth` fewer steps than were `spent`."""
        self._gain += 0.1 * ((worth - spent) / spent - self._gain)
        if self._gain < 0:
            self._gain, self._resting = 0, self._rest
            self._rest = min(2 * self._rest, _MAX_REST)
        elif self._gain > 0.1:
            self._rest = _FIRST_REST
