"""The page table: gives each token a KV cache cell, in pages that sequences may share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import ContextOverflowError, InputError
from .block_allocator import BlockAllocator

if TYPE_CHECKING:
    from .sliding_window import SlidingWindowPool
    from .state_pool import StatePool

PAGE_SIZE = 16
BLANK_STATE = 0
"""The recurrent state before any token: zeros, which are never written."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Prefix(NamedTuple):
    """The KV cache pages and the recurrent state of a sequence's first `length` tokens."""

    length: int = 0
    pages: tuple[int, ...] = ()
    state: int = BLANK_STATE


class PageTable:
    """Maps each sequence to its pages in the KV cache.

    Position p of a sequence is cell p % PAGE_SIZE of that sequence's page p // PAGE_SIZE.

    What one holder of a page has in it never changes. The first to append to a shared page does
    so in place, behind all that the others read, and any other gets a copy.

    With `states`, each sequence also has a recurrent state. A step writes a new one, so a state
    too is shared and never changes. A step with draft tokens also writes the state after each of
    its tokens, so that `roll_back` can drop those that are rejected.
    """

    def __init__(self, capacity: int, *, states: int = 0) -> None:
        self.allocator = BlockAllocator(capacity)
        self.recurrent = states > 0
        self.states = BlockAllocator(1 + states)
        self.states.take()  # BLANK_STATE
        self.state_pool: StatePool | None = None
        """Without it, each state's number is its row in the KV cache."""
        self.windows: SlidingWindowPool | None = None
        self._pages: dict[int, list[int]] = {}
        self._lengths: dict[int, int] = {}
        self._states: dict[int, int] = {}
        self._snapshots: dict[int, Sequence[int]] = {}
        self._filled: dict[int, int] = {}  # No holder of the page reads more cells than this.

    @property
    def num_free_pages(self) -> int:
        return self.allocator.free

    @property
    def sequences(self) -> list[int]:
        return list(self._pages)

    @property
    def checkpointed(self) -> bool:
        """Whether a prefix is reusable only where its state or sliding window was kept."""
        return self.recurrent or self.windows is not None

    def length(self, sequence: int) -> int:
        return self._lengths.get(sequence, 0)

    def pages(self, sequence: int) -> list[int]:
        return list(self._pages.get(sequence, ()))

    def running_pages(self) -> set[int]:
        """The pages that a sequence holds, and not only the prefix cache."""
        return set().union(*self._pages.values())

    def state(self, sequence: int) -> int:
        return self._states.get(sequence, BLANK_STATE)

    def prefix(self, sequence: int) -> Prefix:
        return Prefix(self.length(sequence), tuple(self.pages(sequence)), self.state(sequence))

    def needed(self, counts: Mapping[int, int]) -> int:
        """The free pages that `extend` would take, at most."""
        pages, claimed = 0, set()
        for sequence, count in counts.items():
            length = self.length(sequence)
            pages += pages_for(length + count) - pages_for(length)
            if length % PAGE_SIZE:
                last = self._pages[sequence][-1]
                if last in claimed or not self._may_append(last, length):
                    pages += 1
                claimed.add(last)
        return pages

    def extend(self, counts: Mapping[int, int]) -> list[tuple[int, int]]:
        """Lengthen each sequence by its count of tokens: all of them, or none.

        The caller must then copy the returned pages, each (from, to), before it writes any.
        """
        if (needed := self.needed(counts)) > self.num_free_pages:
            raise ContextOverflowError(
                f"{sum(counts.values())} more tokens need {needed} pages of {PAGE_SIZE}, and "
                f"{self.num_free_pages} of {self.allocator.capacity} are free. "
                "Raise the context (-c, n_ctx)."
            )
        copies = []
        for sequence, count in counts.items():
            pages, length = self._pages.setdefault(sequence, []), self.length(sequence)
            if length % PAGE_SIZE and not self._may_append(pages[-1], length):
                copies.append((pages[-1], self.allocator.take()))
                self.allocator.release(pages[-1])
                pages[-1] = copies[-1][1]
            end = self._lengths[sequence] = length + count
            while len(pages) < pages_for(end):
                pages.append(self.allocator.take())
            for index in range(length // PAGE_SIZE, len(pages)):
                self._filled[pages[index]] = min(PAGE_SIZE, end - index * PAGE_SIZE)
        return copies

    def adopt(self, sequence: int, prefix: Prefix) -> None:
        """Make the sequence a copy of a prefix, with which it shares all pages."""
        for page in prefix.pages:
            self.allocator.hold(page)
        self.states.hold(prefix.state)
        self.truncate(sequence, 0)
        self.set_state(sequence, prefix.state)
        if prefix.length:
            self._pages[sequence], self._lengths[sequence] = list(prefix.pages), prefix.length

    def truncate(self, sequence: int, length: int) -> None:
        """Free the pages past `length` tokens. A sequence with no tokens is forgotten."""
        if self.recurrent and 0 < length < self.length(sequence):
            raise InputError("A recurrent state cannot be wound back. Start the sequence again.")
        self.release_pages_after(sequence, length)

    def keep_snapshots(self, sequence: int, states: Sequence[int]) -> None:
        """Take over the states that preceded a sequence's own, oldest first, until `roll_back`."""
        self._snapshots[sequence] = states

    def roll_back(self, sequence: int, length: int) -> None:
        """Shorten a sequence to within its last step, and release that step's snapshots."""
        snapshots, back = self._snapshots.pop(sequence, ()), self.length(sequence) - length
        if 0 < back <= len(snapshots):
            self.states.hold(snapshots[-back])
            self.set_state(sequence, snapshots[-back])
        for state in snapshots:
            self.states.release(state)
        self.release_pages_after(sequence, length)

    def release_pages_after(self, sequence: int, length: int) -> None:
        """Shorten a sequence and release its pages beyond that. Its recurrent state stays."""
        if length >= self.length(sequence):
            return
        pages = self._pages[sequence]
        while len(pages) > pages_for(length):
            self.allocator.release(pages.pop())
        self._lengths[sequence] = length
        if not length:
            del self._pages[sequence], self._lengths[sequence]
            if sequence in self._states:
                self.states.release(self._states.pop(sequence))

    def set_state(self, sequence: int, state: int) -> None:
        """The sequence takes over the caller's hold on `state`."""
        if sequence in self._states:
            self.states.release(self._states.pop(sequence))
        if state == BLANK_STATE:
            self.states.release(state)
        else:
            self._states[sequence] = state

    def _may_append(self, page: int, length: int) -> bool:
        return self.allocator.ref_count(page) == 1 or self._filled[page] == length % PAGE_SIZE
