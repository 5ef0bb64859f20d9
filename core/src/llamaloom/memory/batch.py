"""A batch of tokens, and its place in the pool."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .pages import PAGE_SIZE, PageTable


@dataclass(frozen=True)
class Batch:
    """One entry for each token. Sequences may be mixed, but each one's tokens come in order."""

    tokens: Sequence[int]
    positions: Sequence[int]
    sequences: Sequence[int]
    outputs: Sequence[int]
    """The rows whose logits are wanted, ascending."""

    def rows_by_sequence(self) -> dict[int, list[int]]:
        rows: dict[int, list[int]] = {}
        for row, sequence in enumerate(self.sequences):
            rows.setdefault(sequence, []).append(row)
        return rows


@dataclass(frozen=True)
class Member:
    """One sequence's share of a step."""

    sequence: int
    rows: list[int]
    pages: NDArray[np.int32]


class Step:
    """A batch whose tokens have been checked and given slots. Graph inputs are made from it."""

    def __init__(self, batch: Batch, table: PageTable) -> None:
        rows = batch.rows_by_sequence()
        _check(batch, rows, table)
        table.extend({sequence: len(own) for sequence, own in rows.items()})
        self.members = [Member(s, own, table.pages(s)) for s, own in rows.items()]
        self.tokens = np.array(batch.tokens, np.int32)
        self.positions = np.array(batch.positions, np.int32)
        self.outputs = np.array(batch.outputs, np.int32)

    def slots(self) -> NDArray[np.int64]:
        """Where each token's key and value go."""
        slots = np.empty(len(self.tokens), np.int64)
        for member in self.members:
            page, within = np.divmod(self.positions[member.rows], PAGE_SIZE)
            slots[member.rows] = member.pages[page] * PAGE_SIZE + within
        return slots

    def reach(self) -> int:
        """All that these sequences hold lies in the slots before this one."""
        return PAGE_SIZE * (1 + max(int(member.pages.max()) for member in self.members))

    def visibility(self, slots: int) -> NDArray[np.bool_]:
        """(tokens, slots): whether the slot holds this token, or an earlier one of its sequence."""
        visible = np.empty((len(self.tokens), slots), np.bool_)
        for member in self.members:
            held = np.full((slots // PAGE_SIZE, PAGE_SIZE), np.iinfo(np.int32).max, np.int32)
            held[member.pages] = np.arange(len(member.pages) * PAGE_SIZE).reshape(-1, PAGE_SIZE)
            visible[member.rows] = held.reshape(-1) <= self.positions[member.rows, None]
        return visible

    def undo(self, table: PageTable) -> None:
        """Give the slots back, because the step did not run to its end."""
        for member in self.members:
            table.truncate(member.sequence, int(self.positions[member.rows[0]]))


def _check(batch: Batch, rows: dict[int, list[int]], table: PageTable) -> None:
    count = len(batch.tokens)
    if not 0 < count == len(batch.positions) == len(batch.sequences):
        raise InputError(
            f"A batch has {count} tokens, {len(batch.positions)} positions and "
            f"{len(batch.sequences)} sequence ids. Give one of each for at least one token."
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
