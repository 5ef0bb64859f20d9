"""A batch of tokens, and their cells in the KV cache."""

import copy
import itertools
from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import ContextOverflowError, InputError
from .page_table import PAGE_SIZE, PageTable
from .sliding_window import SlidingWindowPool
from .state_pool import StatePool


class Embedded(NamedTuple):
    """Rows of a batch that are part of an image."""

    row: int
    """The first row."""
    values: NDArray[np.float32]
    """(rows, depth * width): what enters the first block, then what is added after each next."""
    bidirectional: bool
    """Whether they all attend to each other."""


@dataclass(frozen=True)
class Batch:
    """The input of a forward pass, as flat arrays with one entry for each token.

    A sequence's tokens come in order, and in a recurrent model they are adjacent.
    """

    tokens: Sequence[int]
    positions: Sequence[int]
    sequences: Sequence[int]
    outputs: Sequence[int]
    """The rows whose results are wanted, ascending."""
    segments: Sequence[int] | None = None
    """Which text of a pair each token is in. By default, the first."""
    sources: Sequence[int] | None = None
    """For an encoder-decoder: how many first tokens of each token's sequence are the encoder's."""
    scales: Sequence[tuple[float, ...]] | None = None
    """For each token, the scale of each adapter. By default, those that they were loaded with."""
    embedded: Sequence[Embedded] = ()
    places: Sequence[Sequence[int]] | None = None
    """Each token's place on M-RoPE's four axes, if images have made them leave its position."""
    short_rope: bool = False
    """Whether LongRoPE takes its short factors even if the context is beyond the trained one."""
    drafted: Collection[int] = ()
    """The sequences that end in draft tokens. `PageTable.roll_back` must follow for each."""
    hidden: NDArray[np.float32] | None = None
    """For a step of the draft head, which has no recurrent state: the state before each token."""

    def rows_by_sequence(self) -> dict[int, list[int]]:
        rows: dict[int, list[int]] = {}
        for row, sequence in enumerate(self.sequences):
            rows.setdefault(sequence, []).append(row)
        return rows

    def to_draft(self, caches: bool) -> "Batch":
        """The batch as a draft head runs it, with each sequence's last row as an output.

        Unless the head `caches`, only those rows run. They then see the cells before the first
        row, and RoPE counts them as at that row.
        """
        firsts, lasts = ([own[end] for own in self.rows_by_sequence().values()] for end in (0, -1))
        if caches:
            return replace(self, outputs=lasts, drafted=())
        places = self.places or [(position,) * 4 for position in self.positions]
        return Batch(
            [self.tokens[row] for row in lasts],
            [self.positions[row] - 1 for row in firsts],
            [self.sequences[row] for row in lasts],
            range(len(lasts)),
            scales=self.scales and [self.scales[row] for row in lasts],
            places=[places[row] for row in firsts],
            hidden=None if self.hidden is None else self.hidden[lasts],
        )


class SequenceRows(NamedTuple):
    """One sequence of a step: its rows in the batch, and all its KV pages."""

    sequence: int
    rows: list[int]
    pages: list[int]


class Rectangle(NamedTuple):
    """A run of a step's sequences that have equally many tokens, for recurrent layers."""

    sequences: int
    tokens: int
    snapshots: bool = False
    """Whether the state after each token is kept, and not only the last."""


class PreparedBatch:
    """A batch whose tokens have been checked and given KV cache cells, for a graph's inputs.

    A model's weights push all else out of the caches, which makes each numpy call cost some ten
    microseconds. So what a step of one token needs is made with lists and `array`.
    """

    windowed: "PreparedBatch"
    """The same step in the sliding window pool."""

    def __init__(self, batch: Batch, table: PageTable, *, extends: bool = True) -> None:
        """Unless it `extends` the sequences, its tokens only read cells, and need no `undo`."""
        rows = batch.rows_by_sequence()
        if extends:
            _check(batch, rows, table)
        self.tokens = array("i", batch.tokens)
        self.positions = array("i", batch.positions)
        self.outputs = array("i", batch.outputs)
        self.segments = array("i", batch.segments or [0] * len(self.tokens))
        self.sources, self.embedded, self.places = batch.sources, batch.embedded, batch.places
        self.scales, self.short_rope = batch.scales or (), batch.short_rope
        self.drafted, self.hidden = batch.drafted, batch.hidden
        self.copies = table.extend({s: len(own) for s, own in rows.items()} if extends else {})
        """Pages to copy before the step runs, each (from, to)."""
        self.members = [SequenceRows(s, own, table.pages(s)) for s, own in rows.items()]
        recurrent = rows if table.recurrent and batch.hidden is None else ()
        self.old_states = array("i", map(table.state, recurrent))
        self.new_states = array("i", [table.states.take() for _ in recurrent])
        self.snapshots = {
            sequence: [table.states.take() for _ in rows[sequence][1:]]
            for sequence in (batch.drafted if table.recurrent else ())
        }
        """For each sequence with draft tokens, its states after all but the last of its tokens."""
        self.old_rows, self.new_rows = self.old_states, self.new_states
        """Those states' rows in the KV cache."""
        self.snapshot_rows = self.snapshots

    def place_states(self, pool: StatePool) -> None:
        """Give the states rows of a pool that swaps, where their numbers are not their rows."""
        pool.place(self.old_states, self._written_states())
        self.snapshot_rows = {s: pool.physical(states) for s, states in self.snapshots.items()}
        self.old_rows = array("i", pool.physical(self.old_states))
        self.new_rows = array("i", pool.physical(self.new_states))

    def allocate_windows(self, windows: SlidingWindowPool) -> list[tuple[int, int]]:
        """Set `windowed`. The caller must copy the returned physical pages, as with `copies`."""
        starts = {member.sequence: self.positions[member.rows[0]] for member in self.members}
        copies = windows.allocate(starts, self.copies)
        self.windowed = copy.copy(self)
        self.windowed.members = []
        for sequence, rows, pages in self.members:
            # The pages before the window are never read, so any page may stand for them.
            own = windows.physical(pages[(first := windows.first_page(starts[sequence])) :])
            self.windowed.members.append(SequenceRows(sequence, rows, own[:1] * first + own))
        return copies

    def rectangles(self) -> tuple[Rectangle, ...]:
        if not self.new_states:
            return ()
        runs = itertools.groupby((len(m.rows), m.sequence in self.snapshots) for m in self.members)
        return tuple(Rectangle(len(list(run)), *kind) for kind, run in runs)

    def state_table(self) -> "array[int]":
        """As `hookspecs.kernels.States` describes it."""
        table = [-1] * (2 * len(self.tokens))
        for member, old, new in zip(self.members, self.old_rows, self.new_rows, strict=True):
            table[2 * member.rows[0]], table[2 * member.rows[-1] + 1] = old, new
            for row, kept in zip(
                member.rows, self.snapshot_rows.get(member.sequence, ()), strict=False
            ):
                table[2 * row + 1] = kept
        return array("i", table)

    def cells(self) -> "array[int]":
        """The KV cache cell of each token's key and value."""
        cells = array("q", bytes(8 * len(self.tokens)))
        for _, rows, pages in self.members:
            for row in rows:
                page, within = divmod(self.positions[row], PAGE_SIZE)
                cells[row] = pages[page] * PAGE_SIZE + within
        return cells

    def reach(self) -> int:
        """The number of KV cells up to the end of the last page that these sequences use."""
        return PAGE_SIZE * (1 + max([max(member.pages) for member in self.members]))

    @property
    def looks_ahead(self) -> bool:
        """Whether some tokens see later ones even in causal layers."""
        return any(part.bidirectional for part in self.embedded) if self.embedded else False

    def visible_lengths(self) -> list[int]:
        """How many positions each token sees in a causal layer."""
        ends = [position + 1 for position in self.positions]
        for row, values, bidirectional in self.embedded:
            if bidirectional:
                ends[row : row + len(values)] = [ends[row + len(values) - 1]] * len(values)
        return ends

    def times(self) -> "array[int]":
        """The positions as RoPE counts them."""
        return array("i", [place[0] for place in self.places]) if self.places else self.positions

    def page_table(self, size: int) -> "array[int]":
        """As `hookspecs.kernels.Pages` describes it, padded to `size`."""
        table = [0] * (3 * len(self.tokens))
        for _, rows, pages in self.members:
            length, start = self.positions[rows[-1]] + 1, len(table)
            for row in rows:
                table[3 * row : 3 * row + 3] = self.positions[row], length, start
            table += pages
        if self.looks_ahead:
            table[1 : 3 * len(self.tokens) : 3] = self.visible_lengths()
        padded = array("i", table)
        padded.frombytes(bytes(4 * (size - len(table))))
        return padded

    def ahead(self, cells: int) -> NDArray[np.int32]:
        """(tokens, cells): how far the cell's token is ahead of this one, if it is visible."""
        distances = np.empty((len(self.tokens), cells), np.int32)
        for _, rows, pages in self.members:
            by_page = np.full((cells // PAGE_SIZE, PAGE_SIZE), np.iinfo(np.int32).max, np.int32)
            # Of a page that is listed twice, the later place counts.
            by_page[pages] = np.arange(len(pages) * PAGE_SIZE).reshape(-1, PAGE_SIZE)
            distances[rows] = by_page.reshape(-1) - np.asarray(self.positions)[rows, None]
        return distances

    def commit(self, table: PageTable) -> None:
        for member, state in zip(self.members, self.new_states, strict=False):
            table.set_state(member.sequence, state)
        for sequence, states in self.snapshots.items():
            table.keep_snapshots(sequence, states)

    def undo(self, table: PageTable) -> None:
        """Free the cells, because the step did not run to its end."""
        for member in self.members:
            table.release_pages_after(member.sequence, self.positions[member.rows[0]])
        for state in self._written_states():
            table.states.release(state)

    def _written_states(self) -> list[int]:
        return [*self.new_states, *itertools.chain(*self.snapshots.values())]


def _check(batch: Batch, rows: dict[int, list[int]], table: PageTable) -> None:
    count = len(batch.tokens)
    if not 0 < count == len(batch.positions) == len(batch.sequences):
        raise InputError(
            f"A batch has {count} tokens, {len(batch.positions)} positions and "
            f"{len(batch.sequences)} sequence ids. Give one of each for at least one token."
        )
    if table.recurrent and any(own[-1] - own[0] >= len(own) for own in rows.values()):
        raise InputError("A recurrent model needs each sequence's tokens in adjacent rows.")
    states = len(rows) + sum(len(rows[sequence]) - 1 for sequence in batch.drafted)
    if table.recurrent and batch.hidden is None and states > table.states.free:
        raise ContextOverflowError(
            f"{len(rows)} sequences need {states} recurrent states, and {table.states.free} are "
            "free. Raise the number of sequences (-np, n_parallel)."
        )
    outputs = list(batch.outputs)
    if outputs != sorted({row for row in outputs if 0 <= row < count}):
        raise InputError(f"The outputs {outputs!r:.80} are not ascending rows of {count} tokens.")
    for sequence, own in rows.items():
        for expected, row in enumerate(own, table.length(sequence)):
            if batch.positions[row] != expected:
                raise InputError(
                    f"Row {row} puts a token at position {batch.positions[row]} of sequence "
                    f"{sequence}, whose next position is {expected}. Truncate the sequence first."
                )
