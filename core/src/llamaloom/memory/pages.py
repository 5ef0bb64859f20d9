"""Hands out the pool's slots, one for each token, in pages."""

import heapq
from collections.abc import Mapping

from ..errors import ContextOverflowError

PAGE_SIZE = 16


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class PageTable:
    """Position p of a sequence is slot p % PAGE_SIZE of that sequence's page p // PAGE_SIZE.

    The lowest free page always goes first. That keeps the range which masked attention reads
    short, and the rest of the pool untouched.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        """In pages."""
        self._pages: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}
        self._returned: list[int] = []  # A heap of the free pages below `_untouched`.
        self._untouched = 0

    @property
    def free_pages(self) -> int:
        return self.capacity - self._untouched + len(self._returned)

    def length(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0)

    def pages(self, sequence: int) -> list[int]:
        return list(self._pages.get(sequence, ()))

    def extend(self, counts: Mapping[int, int]) -> None:
        """Lengthen each sequence by its count of tokens: all of them, or none."""
        lengths = {sequence: self.length(sequence) + count for sequence, count in counts.items()}
        needed = sum(pages_for(n) - pages_for(self.length(s)) for s, n in lengths.items())
        if needed > self.free_pages:
            raise ContextOverflowError(
                f"{sum(counts.values())} more tokens need {needed} pages of {PAGE_SIZE}, and "
                f"{self.free_pages} of {self.capacity} are free. Raise the context (-c, n_ctx)."
            )
        self._lengths.update(lengths)
        for sequence, length in lengths.items():
            pages = self._pages.setdefault(sequence, [])
            while len(pages) < pages_for(length):
                pages.append(self._take())

    def truncate(self, sequence: int, length: int) -> None:
        """Keep at most the first `length` tokens. A sequence with none is forgotten."""
        if length >= self.length(sequence):
            return
        pages = self._pages[sequence]
        while len(pages) > pages_for(length):
            heapq.heappush(self._returned, pages.pop())
        self._lengths[sequence] = length
        if not length:
            del self._pages[sequence], self._lengths[sequence]

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        self._untouched += 1
        return self._untouched - 1
