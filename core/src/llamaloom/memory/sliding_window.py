"""The KV cache of sliding window attention layers."""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping, Sequence

from ..errors import ContextOverflowError, InputError
from .block_allocator import BlockAllocator
from .page_table import PAGE_SIZE, PageTable, pages_for


class SlidingWindowPool:
    """The small KV cache of sliding window layers.

    A logical page has a physical page here while it is in a running sequence's window. Those that
    are `kept` for the prefix cache stay longer, as far as there is room.
    """

    def __init__(self, table: PageTable, size: int, capacity: int) -> None:
        self._table, self._size = table, size
        self.allocator = BlockAllocator(capacity)
        self._physical: dict[int, int] = {}  # By logical page.
        self._kept: OrderedDict[int, None] = OrderedDict()  # Least recent first.
        table.allocator.on_free = self._drop

    @property
    def kept(self) -> int:
        return len(self._kept)

    def first_page(self, length: int) -> int:
        """The index of the first page in the window of the token that follows `length` tokens."""
        return max(0, length - self._size + 1) // PAGE_SIZE

    def physical(self, pages: Iterable[int]) -> list[int]:
        return [self._physical[page] for page in pages]

    def logical(self, physical: Container[int]) -> set[int]:
        return {page for page, own in self._physical.items() if own in physical}

    def holds(self, pages: Iterable[int]) -> bool:
        return all(page in self._physical for page in pages)

    def usable(self, pages: Sequence[int], length: int) -> int:
        """The longest start of a prefix whose sliding window is still here."""
        while length and not self.holds(
            reversed(pages[self.first_page(length) : pages_for(length)])
        ):
            length = (length - 1) // PAGE_SIZE * PAGE_SIZE
        return length

    def keep(self, pages: Sequence[int], length: int) -> None:
        """Keep the pages needed to resume from `length`, or from the start of its last page."""
        for page in reversed(
            pages[self.first_page(length - length % PAGE_SIZE) : pages_for(length)]
        ):
            if page in self._physical:
                self._kept[page] = None
                self._kept.move_to_end(page)

    def keep_only(self, count: int) -> None:
        """Keep only the most recent pages, at least one window. Later steps reuse the others."""
        while len(self._kept) > max(count, pages_for(self._size) + 2):
            self._kept.popitem(last=False)

    def allocate(
        self, starts: Mapping[int, int], copies: Sequence[tuple[int, int]], *, blank: bool = False
    ) -> list[tuple[int, int]]:
        """Allocate physical pages for sequences that were extended from these lengths.

        Return `copies` as physical pages. With `blank`, the caller will fill the whole window.
        """
        wanted = [target for _, target in copies]
        for sequence, start in starts.items():
            pages, first = self._table.pages(sequence), self.first_page(start)
            old = first if blank else pages_for(start)
            wanted += [page for page in pages[old:] if page not in self._physical]
            read = {*pages[first:old], *(source for source, _ in copies)}.difference(wanted)
            if not self.holds(read):
                raise InputError("A sliding window cannot be wound back so far. Start again.")
        if wanted:
            self._make_room(len(wanted), starts, {source for source, _ in copies})
            self._physical.update((page, self.allocator.take()) for page in wanted)
        return [(self._physical[source], self._physical[target]) for source, target in copies]

    def _make_room(self, count: int, starts: Mapping[int, int], needed: set[int]) -> None:
        table = self._table
        for sequence in table.sequences:
            needed.update(
                table.pages(sequence)[
                    self.first_page(starts.get(sequence, table.length(sequence))) :
                ]
            )
        for page in self._physical.keys() - needed - self._kept.keys():
            self._drop(page)
        if self.allocator.free < count:
            spare = [page for page in self._kept if page not in needed]
            for page in spare[: count - self.allocator.free]:
                self._drop(page)
        if self.allocator.free < count:
            raise ContextOverflowError(
                "The sliding windows do not fit. Raise the number of sequences (-np, n_parallel)."
            )

    def _drop(self, page: int) -> None:
        self._kept.pop(page, None)
        if page in self._physical:
            self.allocator.release(self._physical.pop(page))
