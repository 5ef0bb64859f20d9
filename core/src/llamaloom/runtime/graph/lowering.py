"""Lowers a traced forward pass to ggml's operations: the plain path, which every device runs.

An operation is lowered as it was declared, unless the runtime has a rule for it. The rules here
are for those that need what only the runtime knows: the batch, LoRA terms or the kind of device.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...nn import Operation, Tensor, attention, functions, layers, rope, tensor
from ...nn.tensor import ForwardError
from ..ops import experts, ngrams
from ..ops.matmul import adapted_rows, linear, product
from ..ops.rope import rotate
from .builder import Fill, GraphBuilder
from .expansion import PRIMITIVES, expand
from .tracing import select

Rule = Callable[..., Any]
"""A lowering rule: a function of the graph, an operation, and its lowered inputs."""
_Rule = TypeVar("_Rule", bound=Rule)


@dataclass
class Deferred:
    """An operation that is built lazily, so that a later one can fuse it instead."""

    node: Tensor
    inputs: tuple[Any, ...]
    build: Callable[[], Handle]

    @functools.cached_property
    def built(self) -> Handle:
        return self.build()


def settle(value: Any) -> Any:
    return value.built if isinstance(value, Deferred) else value


def deferring(rule: Rule) -> Rule:
    return lambda g, node, *inputs: Deferred(node, inputs, lambda: rule(g, node, *inputs))


def takes_deferred(rule: _Rule) -> _Rule:
    """Mark a rule that builds its `Deferred` inputs itself."""
    rule.takes_deferred = True  # type: ignore[attr-defined]
    return rule


def apply(rule: Rule, g: GraphBuilder, node: Tensor, inputs: Iterable[Any]) -> Any:
    if hasattr(rule, "takes_deferred"):
        return rule(g, node, *inputs)
    return rule(g, node, *[x.built if type(x) is Deferred else x for x in inputs])


def lower(
    g: GraphBuilder,
    operations: Iterable[Tensor],
    rules: Mapping[Operation, Rule],
    spans: dict[Tensor, range] | None = None,
) -> dict[Tensor, Any]:
    """Lower each operation, some to `Deferred`. `spans` receives their ggml tensors' indices."""
    values: dict[Tensor, Any] = {}
    for node in operations:
        start = 0 if spans is None else g.count
        rule = rules.get(node.op, declared)
        values[node] = apply(rule, g, node, map(values.__getitem__, node.inputs))
        if spans is not None:
            spans[node] = range(start, g.count)
    return values


def declared(g: GraphBuilder, node: Tensor, *inputs: Handle) -> Handle:
    """The rule that follows the operation's own lowering."""
    if node.op.lowering is None:
        raise ForwardError(f"The operation {node.op.name} has no lowering in this kind of model.")
    # Layers repeat, so an operation is expanded once for all calls that look alike.
    alike = [
        (x.shape, x.is_constant, node.inputs.index(x)) if isinstance(x, Tensor) else x
        for x in node.arguments
    ]
    key: object = node.op, *alike
    try:
        first, expansion = g.shared.get(key, (node, None))
    except TypeError:  # An argument cannot be hashed.
        key, first, expansion = node, node, None
    if expansion is None:
        g.shared[key] = first, (expansion := expand(node.op.name, [node], node.inputs))
    return expansion.build(g, zip(first.inputs, inputs, strict=True))[0]


def _embed(g: GraphBuilder, node: Tensor, numbers: Handle) -> Handle:
    return adapted_rows(g, node, g.op("get_rows", g.stored(node.subject.weight), numbers), numbers)


def rms_norm(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    """As it was declared. Each norm has its own weight, so no two could share an expansion."""
    norm = node.subject
    return g.op("mul", g.op("rms_norm", g.uncopied(x), norm.epsilon), g.stored(norm.weight))


def add(g: GraphBuilder, node: Tensor, a: Handle, b: Handle) -> Handle:
    """As it was declared, by a short cut for the residual stream."""
    plain = node.inputs[0].shape == node.shape and a not in g.slices and b not in g.slices
    return g.op("add", a, b) if plain else declared(g, node, a, b)


def _gate(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    return g.op("swiglu_split", *(linear(g, layer, x) for layer in node.subject))


def _by_head(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    tokens, heads, size = node.inputs[0].shape
    by_head = g.swap_outer(g.uncopied(x))
    if not g.on_gpus:  # The CPU's quickest products need contiguous rows.
        by_head = g.reshape(by_head, (heads, tokens, size))
    by_token = g.swap_outer(product(g, node.subject, by_head))
    result = g.reshape(by_token, node.shape)
    if g.reads_strides and not g.is_dense(by_token):
        g.permuted[result] = by_token
    return result


def _by_position(g: GraphBuilder, node: Tensor) -> Handle:
    _, function = node.subject

    def fill(step: Any) -> Any:
        return np.ascontiguousarray(function(np.asarray(step.positions)), np.float32)

    return g.step_input(f"by position {hash(function)}", F32, node.shape, fill)


def _text_shares(g: GraphBuilder, node: Tensor) -> Handle:
    def fill(step: Any) -> Any:
        shares = np.zeros(node.shape, np.float32)
        for member in step.members:
            shares[np.ix_(member.rows, member.rows)] = 1 / len(member.rows)
        return shares

    return g.step_input("means", F32, node.shape, fill)


def _shift(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    offset, tokens = node.subject, node.shape[0]

    def neighbours(step: Any) -> Any:
        """The row of each token's neighbour, or -1 where its text ends before that."""
        found = np.full(tokens, -1, np.int32)
        for member in step.members:
            rows = np.asarray(member.rows)
            places = np.arange(len(rows)) + offset
            inside = (places >= 0) & (places < len(rows))
            found[rows[inside]] = rows[places[inside]]
        return found

    def sources(step: Any) -> Any:
        found = neighbours(step)  # A token's own row is no other text's, which might hold NaN.
        return np.where(found < 0, np.arange(tokens, dtype=np.int32), found)

    def present(step: Any) -> Any:
        return (neighbours(step) >= 0).astype(np.float32)

    if offset:
        x = g.op("get_rows", x, g.step_input(f"rows at {offset}", I32, (tokens,), sources))
        x = g.op("mul", x, g.step_input(f"present at {offset}", F32, (tokens, 1), present))
    return x


def _select(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    rows = g.step_input("outputs", I32, node.shape[:1], lambda step: step.outputs)
    flat = g.reshape(x, (node.inputs[0].shape[0], math.prod(node.shape[1:])))
    return g.reshape(g.op("get_rows", flat, rows), node.shape)


def _ids(fill: Fill) -> Rule:
    return lambda g, node: g.step_input(node.op.name, I32, node.shape, fill)


RULES: dict[Operation, Rule] = {
    **PRIMITIVES,
    **experts.RULES,
    **ngrams.RULES,
    functions.token_ids: _ids(lambda step: step.tokens),
    functions.position_ids: _ids(lambda step: step.times()),
    functions.segment_ids: _ids(lambda step: step.segments),
    functions.of_positions: _by_position,
    functions.text_shares: _text_shares,
    tensor.add: add,
    tensor.reshape_rows: lambda g, node, x: g.reshape(x, node.shape),
    layers.weighted_rms_norm: rms_norm,
    layers.embed: _embed,
    layers.projection: lambda g, node, x: [linear(g, layer, x) for layer in node.subject],
    layers.projection_part: lambda g, node, parts: parts[node.subject],
    layers.gate_product: _gate,
    layers.head_product: _by_head,
    layers.shift: _shift,
    attention.read_cache: lambda g, node: g.stored(node.arguments[0]),
    rope.rotation: lambda g, node, x, positions: rotate(
        g, node.subject, g.uncopied(x), positions, interleaved=node.subject.interleaved
    ),
    select: _select,
}
