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
    # Or the old states would be read before the last layer has ended, perhaps on another device.
    g.order(node, g.uncopied(inputs[0]))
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
        writes.append(_write(g, pool, states, new))
        member, row = member + sequences, row + sequences * tokens
    whole = functools.reduce(lambda a, b: g.op("concat", a, b, 1), results)
    return [g.reshape(whole, node.shape), *writes]


def _write(g: GraphBuilder, pool: Handle, states: Handle, rows: Handle) -> Handle:
    """Write each sequence's new state to its row of the pool."""
    sequences, size = rows.ne[0], pool.ne[0]
    part = g.slices.get(states)
    if not (g.on_gpus and part and part.runs % sequences == 0):
        return g.op("set_rows", pool, g.reshape(states, (sequences, size)), rows)
    # Spares the kernel that would copy a slice first: each run is written to its place in the row.
    runs = part.runs // sequences
    strides = part.stride, runs * part.stride
    source = g.view(part.source, (runs, sequences, part.length), strides, offset=part.offset)
    target = g.view(pool, (runs, pool.ne[1], part.length), (part.length, size))
    return g.op("set_rows", target, source, rows)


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
