"""The hidden states that drafters read: those of each sequence's latest tokens."""

import numpy as np
from numpy.typing import NDArray

from ..memory import PageTable, PreparedBatch

Floats = NDArray[np.float32]


class HiddenStates:
    """For each sequence, the states at which its last step may turn out to end."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._states: dict[int, dict[int, Floats]] = {}

    def note(self, step: PreparedBatch, states: Floats) -> None:
        """Keep some of a step's states. They are those of all its tokens, or of its outputs."""
        given = range(len(states)) if len(states) == len(step.tokens) else step.outputs
        by_row = dict(zip(given, states, strict=True))
        self._states = {s: own for s, own in self._states.items() if self._table.length(s)}
        for sequence, rows, _ in step.members:
            kept = rows if sequence in step.drafted else rows[-1:]
            self._states[sequence] = {
                step.positions[row]: by_row[row].copy() for row in kept if row in by_row
            }

    def at(self, sequence: int, position: int) -> Floats | None:
        """None if that token came from a cache, which has no hidden states."""
        return self._states.get(sequence, {}).get(position)

    def before(self, step: PreparedBatch, size: int) -> Floats:
        """For each sequence of a step, the state before its first token, or else zeros."""
        states = np.zeros((len(step.members), size), np.float32)
        for index, (sequence, rows, _) in enumerate(step.members):
            if (state := self.at(sequence, step.positions[rows[0]] - 1)) is not None:
                states[index] = state
        return states
