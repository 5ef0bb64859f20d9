"""Lowers recurrent layers, to a backend's kernel or else with their `advance`.

That needs sequences of equal length, so it runs once for each such group (a rectangle), while
other layers see the whole batch. Each reads its sequences' old states from the layer's pool, and
writes the new ones to other rows.
"""

import functools
import math
from array import array
from collections.abc import Container

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import I32
from ...hookspecs.kernels import Products, States
from ...memory import PreparedBatch
from ...nn import Operation, Tensor
from ...nn.recurrent import concatenate, delta_net, recurrence, recurrence_result
from ...nn.tensor import ForwardError
from ..graph.builder import GraphBuilder
from ..graph.expansion import check_shape, expand, traced
from ..graph.lowering import Rule

_old_state = Operation("state", lambda shape: shape)


def rules(kernels: Products | None, on_cpu: Container[nn.Module]) -> dict[Operation, Rule]:
    def recur(g: GraphBuilder, node: Tensor, *inputs: Handle) -> list[Handle]:
        """The result, and then the writes to the pool."""
        layer: nn.Recurrent = node.arguments[0]
        if g.shared.setdefault(layer, node) is not node:
            name = type(layer).__name__
            raise ForwardError(
                f"A {name} has one state, so it can run only once in a forward pass."
            )
        if kernels and layer in on_cpu and (result := _on_kernel(g, kernels, node, inputs)):
            return [g.reshape(result, node.shape)]
        return _by_rectangles(g, node, inputs)

    return {recurrence: recur, recurrence_result: lambda g, node, parts: parts[0]}


def _on_kernel(
    g: GraphBuilder, kernels: Products, node: Tensor, inputs: tuple[Handle, ...]
) -> Handle | None:
    layer, tokens = node.arguments[0], node.shape[0]
    inputs = tuple(g.reshape(one, x.shape) for one, x in zip(inputs, node.inputs, strict=True))
    table = g.step_input("state table", I32, (tokens, 2), PreparedBatch.state_table)
    states = States(pool=g.stored(layer), table=table, tokens=tokens)
    match type(layer).advance:  # A subclass may compute something else.
        case nn.Convolution.advance:
            bias = g.stored(layer.bias) if layer.bias else None
            return kernels.convolve(g, layer, states, [*inputs, g.stored(layer.weight), bias])
        case nn.DeltaRule.advance:
            return kernels.delta_rule(g, layer, states, inputs)
        case nn.Scan.advance if node.inputs[2].shape[1] == 1:
            x, step, *others = inputs
            return kernels.scan(g, layer, states, [x, g.op("softplus", step), *others])
    return None


def _by_rectangles(g: GraphBuilder, node: Tensor, inputs: tuple[Handle, ...]) -> list[Handle]:
    layer: nn.Recurrent = node.arguments[0]
    name, pool = type(layer).__name__, g.stored(layer)
    # Or the old states would be read before the last layer has ended, perhaps on another device.
    g.order(node, g.uncopied(inputs[0]))
    results, writes = [], []
    member = row = 0
    for sequences, tokens, snapshots in g.rectangles:
        state, members = (
            _old_state((sequences, *layer.state_shape)),
            range(member, member + sequences),
        )
        parts = [_rectangle(x, sequences, tokens, row) for x in node.inputs]
        result, *states = (_with_snapshots if snapshots else _advance)(layer, state, *parts)
        check_shape(f"For its result, {name}", result, (sequences, tokens, *node.shape[1:]))

        given = dict(zip(node.inputs, inputs, strict=True))
        given[state] = g.reshape(g.op("get_rows", pool, _rows(g, members, None)), state.shape)
        rows, *built = expand(name, [result, *states], given).build(g, given.items())
        results.append(g.reshape(rows, (sequences * tokens, math.prod(node.shape[1:]))))
        writes += [_write(g, pool, new, _rows(g, members, back)) for back, new in enumerate(built)]
        member, row = member + sequences, row + sequences * tokens
    whole = functools.reduce(lambda a, b: g.op("concat", a, b, 1), results)
    return [g.reshape(whole, node.shape), *writes]


def _advance(layer: nn.Recurrent, state: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The result and the last state."""
    name = type(layer).__name__
    both = traced(name, layer.advance, state, *inputs)
    if not (isinstance(both, tuple) and len(both) == 2):
        raise ForwardError(f"{name} gave {both!r:.80}, not a result and a state.")
    check_shape(f"For its state, {name}", both[1], state.shape)
    return list(both)


def _with_snapshots(layer: nn.Recurrent, state: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The result, and the state after each token, newest first."""
    tokens = next(x.shape[1] for x in inputs if not x.is_constant)
    match type(layer).advance:
        case nn.DeltaRule.advance:
            both, shape = delta_net(state, *inputs, kept=tokens), inputs[2].shape
            starts = (math.prod(shape) + n * math.prod(state.shape) for n in range(tokens))
            return [nn.view(both, shape), *(nn.view(both, state.shape, (), at) for at in starts)]
        case nn.Convolution.advance:
            series, size = nn.ggml("concat", state, inputs[0].mT, 0), state.shape[-1]
            earlier = [series[..., n : n + size] for n in range(tokens - 1, 0, -1)]
            return _advance(layer, state, *inputs) + earlier
    results, states = [], [state]
    for token in range(tokens):
        parts = (x if x.is_constant else x[:, token : token + 1] for x in inputs)
        result, state = _advance(layer, state, *parts)
        results.append(result)
        states.append(state)
    return [concatenate(results, axis=1), *states[:0:-1]]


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


def _rows(g: GraphBuilder, members: range, back: int | None) -> Handle:
    """The rows of some sequences' old states, or of their new ones from `back` tokens ago.

    Each is an input of its own. Views of one would be copied to a GPU for each layer.
    """

    def fill(step: PreparedBatch) -> "array[int]":
        if back:
            return array(
                "i", [step.snapshot_rows[step.members[n].sequence][-back] for n in members]
            )
        return (step.old_rows if back is None else step.new_rows)[members.start : members.stop]

    return g.step_input(f"states of {members}, {back}", I32, (len(members),), fill)
