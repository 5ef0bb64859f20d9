"""Which experts of a streamed model are in memory. This is the policy, and touches no weights."""

from collections.abc import Iterable

import numpy as np

_HALF_LIFE = 256  # In steps.


class ExpertSlots:
    """The slots that some layers of equal experts share. Layer n's expert e is n * count + e.

    Most slots keep the experts that most steps have used. The rest, enough for two whole layers,
    are a ring for experts in transit. A prompt sweeps through every expert, and so would leave
    nothing in a cache that kept the most recent.
    """

    def __init__(self, *, layers: int, count: int, slots: int) -> None:
        self._kept = slots - 2 * count
        self._uses = np.zeros(layers * count + 1, np.int32)
        self._nobody = layers * count
        self._uses[self._nobody] = -2  # So that any expert may take an empty slot.
        self._owners = np.full(slots, self._nobody)
        self._slots = np.full(layers * count, -1, np.int32)
        self._turn = self._visits = 0
        self._visits_to_halve = _HALF_LIFE * layers

    def use(self, experts: Iterable[int]) -> None:
        """Count a layer's distinct choices in one step."""
        self._uses[list(experts)] += 1
        self._visits += 1
        if self._visits % self._visits_to_halve == 0:
            self._uses[: self._nobody] //= 2

    def slot(self, expert: int) -> int:
        """Its slot, or -1."""
        return int(self._slots[expert])

    def admit(self, expert: int, pinned: set[int]) -> int:
        """Give an expert a slot that is not pinned. Those hold at most two layers less one."""
        uses = self._uses[self._owners[: self._kept]]
        uses[[slot for slot in pinned if slot < self._kept]] = np.iinfo(np.int32).max - 1
        # Within a sweep, the layers that have had their turn are one use ahead.
        if self._kept and uses[slot := int(uses.argmin())] + 1 < self._uses[expert]:
            return self._give(slot, expert)
        while (slot := self._kept + self._turn % (len(self._owners) - self._kept)) in pinned:
            self._turn += 1
        self._turn += 1
        return self._give(slot, expert)

    def clear(self) -> None:
        self._owners[:], self._slots[:] = self._nobody, -1

    def _give(self, slot: int, expert: int) -> int:
        if (owner := self._owners[slot]) != self._nobody:
            self._slots[owner] = -1
        self._owners[slot], self._slots[expert] = expert, slot
        return slot
