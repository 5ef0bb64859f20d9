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

from ... import nn
from ...ggml.arena import Shape
from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...nn import Operation, Tensor, attention, experts, functions, layers, rope
from ...nn.tensor import ForwardError
from ..ops.rope import rotate
from .builder import Fill, GraphBuilder
from .expansion import PRIMITIVES, expand
from .tracing import select

Rule = Callable[..., Any]
"""A lowering rule: a function of the graph, an operation, and its lowered inputs."""
_Rule = TypeVar("_Rule", bound=Rule)
_MAX_ADDED_EXPERTS = 32
_TINY = 1e-20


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
    return rule(g, node, *(inputs if hasattr(rule, "takes_deferred") else map(settle, inputs)))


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
        values[node] = apply(rule, g, node, [values[x] for x in node.inputs])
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


def _product(
    g: GraphBuilder,
    op: str,
    layer: nn.Linear | nn.Experts | nn.HeadLinear,
    x: Handle,
    *chosen: Handle,
) -> Handle:
    weight = layer.weight
    scale = None if isinstance(layer, nn.HeadLinear) else layer.weight_scale
    product = g.op(op, g.stored(weight), x, *chosen)
    # The values of a matrix that has a scale are so large that sums in F16 would overflow.
    if scale or weight in g.exact_sums:
        product = g.in_f32(product)
    return adapted(g, weight, rescaled(g, scale, product, *chosen), x, *chosen)


def rescaled(g: GraphBuilder, scale: nn.Weight | None, product: Handle, *chosen: Handle) -> Handle:
    """A product times its layer's `weight_scale`, if it has one. For experts, give `chosen`."""
    if scale is None:
        return product
    return g.op(
        "mul", product, _of_experts(g, g.stored(scale), *chosen) if chosen else g.stored(scale)
    )


def _of_experts(g: GraphBuilder, scales: Handle, chosen: Handle) -> Handle:
    """The scale of each chosen expert, as (tokens, used, 1)."""
    tokens, used = chosen.ne[1], chosen.ne[0]
    table = g.reshape(scales, (scales.ne[0], 1))
    picked = g.op("get_rows", table, g.reshape(chosen, (tokens * used,)))
    return g.reshape(picked, (tokens, used, 1))


def adapted(
    g: GraphBuilder, weight: nn.Weight, product: Handle, x: Handle, *chosen: Handle
) -> Handle:
    """A product plus its LoRA terms. For experts, give `chosen`, with the tokens outermost."""
    op, rows = ("mul_mat_id", x.ne[2]) if chosen else ("mul_mat", x.ne[1])
    for term in g.terms.get(weight, ()):
        factors = g.factors(term, rows)
        low = g.in_f32(g.op(op, g.stored(term.a), x, *chosen))
        low = g.op("mul", low, g.reshape(factors, (rows, 1, 1)) if chosen else factors)
        product = g.op("add", product, g.in_f32(g.op(op, g.stored(term.b), low, *chosen)))
    return product


def adapted_rows(g: GraphBuilder, node: Tensor, rows: Handle, numbers: Handle) -> Handle:
    """Embedding rows plus their LoRA terms."""
    for term in g.terms.get(node.subject.weight, ()):
        low = g.op("get_rows", g.stored(term.a), numbers)
        low = g.op("mul", low, g.factors(term, node.shape[0]))
        rows = g.op("add", rows, g.product_in_f32(g.stored(term.b), low))
    return rows


def _embed(g: GraphBuilder, node: Tensor, numbers: Handle) -> Handle:
    return adapted_rows(g, node, g.op("get_rows", g.stored(node.subject.weight), numbers), numbers)


def linear(g: GraphBuilder, layer: nn.Linear, x: Handle) -> Handle:
    y = _product(g, "mul_mat", layer, x)
    return y if layer.bias is None else g.op("add", y, g.stored(layer.bias))


def by_token(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    """The input of some experts, with a row for all of a token's choices or for each."""
    tokens, *used, width = node.inputs[0].shape
    return g.reshape(x, (tokens, math.prod(used), width))


def expert_product(
    g: GraphBuilder, node: Tensor, layer: nn.Experts, x: Handle, chosen: Handle
) -> Handle:
    return _product(g, "mul_mat_id", layer, by_token(g, node, x), chosen)


def _gate(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    return g.op("swiglu_split", *(linear(g, layer, x) for layer in node.subject))


def _expert_gate(g: GraphBuilder, node: Tensor, x: Handle, chosen: Handle) -> Handle:
    # CUDA fuses the three only if both products have the very same input.
    x = by_token(g, node, x)
    both = (_product(g, "mul_mat_id", layer, x, chosen) for layer in node.subject)
    return g.op("swiglu_split", *both)


def _choose(g: GraphBuilder, node: Tensor, scores: Handle) -> Handle:
    return g.reshape(g.op("argsort_top_k", scores, node.shape[1]), node.shape)


def _picked(g: GraphBuilder, scores: Handle, chosen: Handle, shape: Shape, count: int) -> Handle:
    """From (rows, many) scores, the (rows, count) that `chosen` names."""
    return g.reshape(g.op("get_rows", g.reshape(scores, (*shape, 1)), chosen), (shape[0], count))


def _pick(g: GraphBuilder, node: Tensor, scores: Handle, chosen: Handle) -> Handle:
    picked = _picked(g, scores, chosen, node.inputs[0].shape, node.shape[1])
    if not node.subject:
        return picked
    return g.op("div", picked, g.op("scale_bias", g.op("sum_rows", picked), 1, _TINY))


def _best_groups(g: GraphBuilder, node: Tensor, scores: Handle) -> Handle:
    (tokens, count), (groups, used, counted) = node.shape, node.subject
    shape = tokens * groups, count // groups
    rows = g.reshape(scores, shape)
    best = g.reshape(g.op("argsort_top_k", rows, counted), (shape[0], counted))
    merits = g.reshape(g.op("sum_rows", _picked(g, rows, best, shape, counted)), (tokens, groups))
    kept = g.reshape(g.op("argsort_top_k", merits, used), (tokens, used))
    grouped = g.reshape(scores, (tokens, groups, shape[1]))
    ruled_out = g.op("scale_bias", grouped, 0, -1 / _TINY)
    return g.reshape(g.op("set_rows", ruled_out, g.op("get_rows", grouped, kept), kept), node.shape)


def _blend(g: GraphBuilder, node: Tensor, each: Handle, shares: Handle) -> Handle:
    tokens, used, width = node.inputs[0].shape
    weighted = g.op("mul", each, g.reshape(shares, (tokens, used, 1)))
    if g.on_gpus and 1 < used <= _MAX_ADDED_EXPERTS:  # Metal has no repeat_back.
        parts = [
            g.view(weighted, node.shape, (used * width,), offset=n * width) for n in range(used)
        ]
        return functools.reduce(functools.partial(g.op, "add"), parts)
    # Sums over the experts.
    return g.reshape(g.op("repeat_back", weighted, g.tensor(F32, (tokens, 1, width))), node.shape)


def _by_head(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    product = _product(g, "mul_mat", node.subject, g.op("cont", g.swap_outer(x)))
    return g.reshape(g.swap_outer(product), node.shape)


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


RULES: dict[Operation, Rule] = PRIMITIVES | {
    functions.token_ids: _ids(lambda step: step.tokens),
    functions.position_ids: _ids(lambda step: step.times()),
    functions.segment_ids: _ids(lambda step: step.segments),
    functions.of_positions: _by_position,
    functions.text_shares: _text_shares,
    layers.embed: _embed,
    layers.projection: lambda g, node, x: [linear(g, layer, x) for layer in node.subject],
    layers.projection_part: lambda g, node, parts: parts[node.subject],
    layers.gate_product: _gate,
    layers.head_product: _by_head,
    layers.shift: _shift,
    experts.top_k: _choose,
    experts.gate_product: _expert_gate,
    experts.product: lambda g, node, x, chosen: expert_product(g, node, node.subject, x, chosen),
    experts.add_bias: lambda g, node, *inputs: g.op("add_id", *inputs),
    experts.scales: lambda g, node, chosen, scales: _of_experts(g, scales, chosen),
    experts.mask_groups: _best_groups,
    experts.gather: _pick,
    experts.weighted_sum: _blend,
    attention.read_cache: lambda g, node: g.stored(node.arguments[0]),
    rope.rotation: lambda g, node, x, positions: rotate(
        g, node.subject, x, positions, interleaved=node.subject.interleaved
    ),
    select: _select,
}
