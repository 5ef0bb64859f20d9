"""Compaction: keeps running sequences at the start of the KV cache, however much is cached."""

from collections.abc import Iterable

from .batch import PreparedBatch
from .page_table import PageTable, pages_for


class PhysicalPageMap:
    """Maps the page table's logical pages to physical pages. At first the two are equal.

    Masked attention reads the KV cache in blocks, up to the last physical page in use. So a running
    sequence's page that lies too far back is swapped with one that is cached or free.
    """

    def __init__(self, table: PageTable, *, block: int) -> None:
        self._table, self._block = table, block
        self._physical: dict[int, int] = {}  # By logical page.
        self._logical: dict[int, int] = {}  # By physical page.

    def physical(self, pages: Iterable[int]) -> list[int]:
        return [self._physical.get(page, page) for page in pages] if self._physical else list(pages)

    def logical(self, physical: Iterable[int]) -> set[int]:
        return {self._logical.get(page, page) for page in physical}

    def compact(self, step: PreparedBatch) -> list[tuple[int, int]]:
        """Make the step's pages physical. The caller must swap the contents of each pair."""
        physical = [self.physical(member.pages) for member in step.members]
        last, swaps = max(map(max, physical)), []
        if last >= self._whole_blocks(max(map(len, physical))):
            running = self._table.running_pages()
            if last >= (limit := self._whole_blocks(len(running))):
                swaps = self._bring_below(limit, step, running)
                physical = [self.physical(member.pages) for member in step.members]
        for member, own in zip(step.members, physical, strict=True):
            member.pages[:] = own
        return swaps

    def _bring_below(
        self, limit: int, step: PreparedBatch, running: set[int]
    ) -> list[tuple[int, int]]:
        vacant = (page for page in range(limit) if self._logical.get(page, page) not in running)
        swaps = []
        for _, rows, pages in step.members:
            written = pages_for(step.positions[rows[0]])
            for index, page in enumerate(pages):
                if (far := self._physical.get(page, page)) >= limit:
                    near = next(vacant)
                    other = self._logical.get(near, near)
                    self._physical |= {page: near, other: far}
                    self._logical |= {near: page, far: other}
                    if index < written or self._table.allocator.ref_count(other):
                        swaps.append((near, far))
        return swaps

    def _whole_blocks(self, pages: int) -> int:
        return pages + -pages % self._block
