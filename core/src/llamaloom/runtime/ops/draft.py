"""Gives a draft head its hidden states: the model's from one token earlier, or a batch's own."""

from array import array

from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...memory import PreparedBatch
from ...nn import Operation, Tensor
from ..graph.builder import GraphBuilder
from ..graph.lowering import Rule
from ..graph.tracing import given_states, previous_states
from ..hidden_states import HiddenStates


def rules(kept: HiddenStates | None) -> dict[Operation, Rule]:
    """Without `kept`, graphs can be measured and not run."""

    def previous(g: GraphBuilder, node: Tensor, states: Handle) -> Handle:
        (tokens, size), sequences = node.shape, node.subject
        first = g.step_input(
            "states before",
            F32,
            (sequences, size),
            lambda step: kept.before(step, size),  # type: ignore[union-attr]
        )
        if tokens == sequences:
            return first
        both = g.op("concat", g.reshape(states, node.shape), first, 1)
        return g.op("get_rows", both, g.step_input("rows before", I32, (tokens,), _rows_before))

    return {previous_states: previous, given_states: _given}


def _given(g: GraphBuilder, node: Tensor) -> Handle:
    return g.step_input("hidden states", F32, node.shape, lambda step: step.hidden)


def _rows_before(step: PreparedBatch) -> "array[int]":
    """For each token the row before it, in the step's states followed by `HiddenStates.before`."""
    found = array("i", bytes(4 * len(step.tokens)))
    for index, (_, rows, _) in enumerate(step.members):
        for row, before in zip(rows, [len(found) + index, *rows], strict=False):
            found[row] = before
    return found
