"""A reference-counting allocator of numbered blocks."""

import heapq
from collections.abc import Callable


class BlockAllocator:
    """Allocates reference-counted blocks (pages or recurrent states), the lowest free one first.

    That keeps the range which masked attention reads short, and the rest of the cache untouched.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._ref_counts: list[int] = []  # Of each block that was ever taken.
        self._free_list: list[int] = []  # A heap.
        self.on_free: Callable[[int], None] | None = None

    @property
    def used(self) -> int:
        return len(self._ref_counts) - len(self._free_list)

    @property
    def free(self) -> int:
        return self.capacity - self.used

    @property
    def peak(self) -> int:
        """No block from this one on was ever taken."""
        return len(self._ref_counts)

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block] if block < len(self._ref_counts) else 0

    def take(self) -> int:
        """The caller has checked that one is free."""
        if not self._free_list:
            self._ref_counts.append(1)
            return len(self._ref_counts) - 1
        block = heapq.heappop(self._free_list)
        self._ref_counts[block] = 1
        return block

    def hold(self, block: int) -> None:
        self._ref_counts[block] += 1

    def release(self, block: int) -> None:
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            heapq.heappush(self._free_list, block)
            if self.on_free:
                self.on_free(block)
