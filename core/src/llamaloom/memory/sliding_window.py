"""The KV cache of sliding window attention layers."""

from collections.abc import Iterable, Mapping, Sequence

from ..errors import ContextOverflowError, InputError
from .page_table import PAGE_SIZE, PageTable, pages_for
from .swap import SwappingPool


class SlidingWindowPool(SwappingPool):
    """The small KV cache of sliding window layers.

    A logical page has a physical page here while it is in a running sequence's window. Those that
    are `kept` for the prefix cache stay longer, as far as there is room. After that, up to
    `swap_pages` of them are swapped out to host memory.
    """

    def __init__(self, table: PageTable, size: int, capacity: int, *, swap_pages: int = 0) -> None:
        super().__init__(capacity)
        self._table, self._size, self._swap_pages = table, size, swap_pages
        self._kept: dict[int, None] = {}  # The first is evicted first.
        table.allocator.on_free = self._drop

    @property
    def kept(self) -> int:
        return len(self._kept)

    def first_page(self, length: int) -> int:
        """The index of the first page in the window of the token that follows `length` tokens."""
        return max(0, length - self._size + 1) // PAGE_SIZE

    def holds(self, pages: Iterable[int]) -> bool:
        return all(page in self._physical or page in self.swapped for page in pages)

    def usable(self, pages: Sequence[int], length: int) -> int:
        """The longest start of a prefix whose sliding window is still here."""
        while length and not self.holds(
            reversed(pages[self.first_page(length) : pages_for(length)])
        ):
            length = (length - 1) // PAGE_SIZE * PAGE_SIZE
        return length

    @property
    def window_pages(self) -> int:
        """The most pages that one checkpoint needs."""
        return pages_for(self._size) + 2

    def keep(self, pages: Iterable[int]) -> None:
        """Keep these pages, the most valuable first. Later steps reuse the others."""
        here = [p for p in dict.fromkeys(pages) if p in self._physical or p in self.swapped]
        self._kept = dict.fromkeys(reversed(here))

    def keep_only(self, count: int) -> None:
        """Keep only so many of the most valuable pages."""
        self.keep(list(reversed(self._kept))[:count])

    def allocate(
        self, starts: Mapping[int, int], copies: Sequence[tuple[int, int]], *, blank: bool = False
    ) -> list[tuple[int, int]]:
        """Allocate physical pages for sequences that were extended from these lengths.

        Return `copies` as physical pages. With `blank`, the caller will fill the whole window.
        """
        wanted, absent = [target for _, target in copies], set[int]()
        for sequence, start in starts.items():
            pages, first = self._table.pages(sequence), self.first_page(start)
            old = first if blank else pages_for(start)
            wanted += [page for page in pages[old:] if page not in self._physical]
            read = {*pages[first:old], *(source for source, _ in copies)}.difference(wanted)
            if not self.holds(read):
                raise InputError("A sliding window cannot be wound back so far. Start again.")
            if self.swapped:
                absent |= read & self.swapped.keys()
        if wanted or absent:
            self._make_room(len(wanted) + len(absent), starts, {source for source, _ in copies})
            self._swap_in(sorted(absent))
            self._physical.update((page, self.allocator.take()) for page in wanted)
        return [(self._physical[source], self._physical[target]) for source, target in copies]

    def fetch(self, pages: Sequence[int]) -> None:
        """Swap in those of a running sequence's window that are in host memory."""
        if absent := [page for page in pages if page in self.swapped]:
            self._make_room(len(absent), {}, set(pages))
            self._swap_in(absent)

    def _make_room(self, count: int, starts: Mapping[int, int], needed: set[int]) -> None:
        table = self._table
        for sequence in table.sequences:
            needed.update(
                table.pages(sequence)[
                    self.first_page(starts.get(sequence, table.length(sequence))) :
                ]
            )
        for page in (self._physical.keys() | self.swapped.keys()) - needed - self._kept.keys():
            self._drop(page)
        if self.allocator.free < count:
            self._evict(count, [page for page in self._kept if page not in needed])
        if self.allocator.free < count:
            raise ContextOverflowError(
                "The sliding windows do not fit. Raise the number of sequences (-np, n_parallel)."
            )

    def _evict(self, count: int, spare: list[int]) -> None:
        """Free `count` physical pages. `spare` are the pages that may go, in that order."""
        resident = [page for page in spare if page in self._physical]
        short = count - self.allocator.free
        # Each swap waits for the GPU and copies whole blocks, so a window's pages leave together.
        leaving = resident[: max(short, min(pages_for(self._size), self._swap_pages))]
        on_host = {*self.swapped, *leaving}
        excess = max(0, len(on_host) - self._swap_pages)
        for page in [page for page in spare if page in on_host][:excess]:
            self._drop(page)
        self._swap_out([page for page in leaving if page in self._physical])

    def _drop(self, block: int) -> None:
        self._kept.pop(block, None)
        super()._drop(block)
