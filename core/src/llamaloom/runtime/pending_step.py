"""A forward pass that is prepared, launched and collected by separate calls."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..ggml.buffers import Staged
from ..memory import PageTable, PreparedBatch
from .graph.base_compiler import CompiledGraph
from .graph.compiler import GraphKey


class PageCopies(NamedTuple):
    """Physical KV pages to copy before a step runs, each (from, to)."""

    pairs: Sequence[tuple[int, ...]]
    windowed: bool = False


@dataclass(eq=False)
class PendingStep:
    """A step that `ModelRunner.prepare` has given its KV cells, its graph and its inputs' data.

    Until it is launched, `batch.tokens` may be changed in place. Until it is committed, a sequence
    may be withdrawn, even while a device computes it: later steps queue behind this one, so the
    cells and the state that it still writes are safe to hand out again.
    """

    batch: PreparedBatch
    table: PageTable
    key: GraphKey
    copies: list[PageCopies]
    """Those that have yet to be made. The page table counts on them already."""
    results: list[NDArray[Any]]
    guards: ExitStack
    """Closing this raises if a mapped file has changed under the step."""
    compiled: CompiledGraph = field(init=False)
    inputs: Sequence[Staged] = field(init=False)
    outputs: Sequence[Staged] = field(init=False)
    _uncommitted: dict[int, int] = field(init=False)  # Each sequence's index among the members.

    def __post_init__(self) -> None:
        self._uncommitted = {one.sequence: at for at, one in enumerate(self.batch.members)}

    def stage(self, compiled: CompiledGraph) -> None:
        """Make the data of a graph's inputs, and tie its results to `results`."""
        self.compiled, self.inputs = compiled, compiled.graph.stage_inputs(self.batch)
        self.outputs = list(map(Staged, compiled.results, self.results))

    def withdraw(self, sequence: int) -> None:
        """Put a sequence back as it was before this step. Its results must then be ignored."""
        index, batch = self._uncommitted.pop(sequence), self.batch
        self.table.release_pages_after(sequence, batch.positions[batch.members[index].rows[0]])
        if batch.new_states:
            self.table.states.release(batch.new_states[index])

    def withdraw_all(self) -> None:
        for sequence in list(self._uncommitted):
            self.withdraw(sequence)

    def commit(self) -> None:
        """Give the sequences their new recurrent states, for the next step to start from."""
        if states := self.batch.new_states:
            for sequence, index in self._uncommitted.items():
                self.table.set_state(sequence, states[index])
        self._uncommitted.clear()
