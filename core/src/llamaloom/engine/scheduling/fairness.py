"""Fair shares of the running sequences, and whom to preempt to restore them.

Slots are shared equally among cache salts (the server's API keys), and a salt's among its groups.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from ..requests.base import Request, RequestGroup
from ..running_sequence import RunningSequence


class Shares:
    """The number of running sequences of each cache salt and each group."""

    def __init__(self, running: Sequence[RunningSequence]) -> None:
        self.groups = Counter[RequestGroup](one.request.group for one in running)
        self.salts = Counter[Hashable](one.request.group.cache_salt for one in running)

    def rank(self, running: RunningSequence) -> tuple[int, int, float]:
        """The sequence with the highest rank is preempted first. The oldest never has it."""
        request = running.request
        return (
            self.salts[request.group.cache_salt],
            self.groups[request.group],
            request.admission_order,
        )

    def must_yield_to(self, running: Request, waiting: Request) -> bool:
        """Whether a running request must make way for a waiting one.

        Their owners are their cache salts or, within one salt, their groups. It must if its owner
        has at least two more slots. It also must if the other owner has none and it overtook that
        request, so small requests cannot starve a large one. It cannot then take the slot back.
        """
        if running.group.cache_salt == waiting.group.cache_salt:
            theirs, own = self.groups[running.group], self.groups[waiting.group]
        else:
            theirs, own = self.salts[running.group.cache_salt], self.salts[waiting.group.cache_salt]
        return theirs >= own + 2 or (own == 0 and running.admission_order > waiting.admission_order)


def preemptible(waiting: Request, running: Sequence[RunningSequence]) -> Iterator[RunningSequence]:
    """The sequences that may be preempted for a waiting request, in order."""
    staying = list(running)
    while True:
        shares = Shares(staying)
        if not (
            candidates := [one for one in staying if shares.must_yield_to(one.request, waiting)]
        ):
            return
        staying.remove(victim := max(candidates, key=shares.rank))
        yield victim
