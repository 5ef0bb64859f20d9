"""Lowers recurrent layers, whose `advance` needs sequences of equal length.

It runs once for each such group (a rectangle), while other layers see the whole batch. Each
reads its sequences' old states from the layer's pool, and writes the new ones to other rows.
"""

import functools
import math

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import I32
from ...nn import Operation, Tensor
from ...nn.recurrent import recurrence, recurrence_result
from ...nn.tensor import ForwardError
from ..graph.builder import GraphBuilder
from ..graph.expansion import check_shape, expand, traced
from ..graph.lowering import Rule

_old_state = Operation("state", lambda shape: shape)


def _recur(g: GraphBuilder, node: Tensor, *inputs: Handle) -> list[Handle]:
    """The result, and then the writes to the pool."""
    layer: nn.Recurrent = node.arguments[0]
    name, pool = type(layer).__name__, g.stored(layer)
    if g.shared.setdefault(layer, node) is not node:
        raise ForwardError(f"A {name} has one state, so it can run only once in a forward pass.")
    results, writes = [], []
    member = row = 0
    for sequences, tokens in g.rectangles:
        state = _old_state((sequences, *layer.state_shape))
        parts = [_rectangle(x, sequences, tokens, row) for x in node.inputs]
        both = traced(name, layer.advance, state, *parts)
        if not (isinstance(both, tuple) and len(both) == 2):
            raise ForwardError(f"{name} gave {both!r:.80}, not a result and a state.")
        result, new_state = both
        check_shape(f"For its result, {name}", result, (sequences, tokens, *node.shape[1:]))
        check_shape(f"For its state, {name}", new_state, state.shape)

        old, new = (_rows(g, side, member, sequences) for side in ("old_rows", "new_rows"))
        given = dict(zip(node.inputs, inputs, strict=True))
        given[state] = g.reshape(g.op("get_rows", pool, old), state.shape)
        rows, states = expand(name, [result, new_state], given).build(g, given.items())
        results.append(g.reshape(rows, (sequences * tokens, math.prod(node.shape[1:]))))
        writes.append(g.op("set_rows", pool, g.reshape(states, (sequences, layer.state_size)), new))
        member, row = member + sequences, row + sequences * tokens
    whole = functools.reduce(lambda a, b: g.op("concat", a, b, 1), results)
    return [g.reshape(whole, node.shape), *writes]


def _rectangle(x: Tensor, sequences: int, tokens: int, first_row: int) -> Tensor:
    if x.is_constant:
        return x
    return nn.view(x, (sequences, tokens, *x.shape[1:]), (), first_row * math.prod(x.shape[1:]))


def _rows(g: GraphBuilder, side: str, first: int, count: int) -> Handle:
    """An input for each rectangle. Views of one would be copied to a GPU for each layer."""
    part = slice(first, first + count)
    return g.step_input(f"{side} {first}", I32, (count,), lambda step: getattr(step, side)[part])


def _result(g: GraphBuilder, node: Tensor, parts: list[Handle]) -> Handle:
    return parts[0]


RULES: dict[Operation, Rule] = {recurrence: _recur, recurrence_result: _result}
