"""The rows of recurrent states on a GPU, which has room only for those of one step."""

import itertools
from collections.abc import Sequence

from ..errors import ContextOverflowError
from .page_table import BLANK_STATE, PageTable
from .swap import SwappingPool


class StatePool(SwappingPool):
    """Gives recurrent states one of `rows` rows, and swaps out the least recently used."""

    def __init__(self, table: PageTable, rows: int) -> None:
        super().__init__(1 + rows)
        self._physical[BLANK_STATE] = self.allocator.take()
        table.states.on_free = self._drop

    def place(self, read: Sequence[int], written: Sequence[int]) -> None:
        """Give rows to the states that are about to be read, and to new ones."""
        needed = dict.fromkeys([BLANK_STATE, *read])
        if len(needed) + len(written) > self.allocator.capacity:
            raise ContextOverflowError(
                f"The recurrent states of {len(written)} sequences do not fit in one step. "
                "Raise the number of sequences (-np, n_parallel)."
            )
        absent = [state for state in needed if state in self.swapped]
        if (short := len(absent) + len(written) - self.allocator.free) > 0:
            idle = (state for state in self._physical if state not in needed)
            self._swap_out(list(itertools.islice(idle, short)))
        self._swap_in(absent)
        for state in needed:  # The most recently used come last.
            self._physical[state] = self._physical.pop(state)
        for state in written:
            self._physical[state] = self.allocator.take()
