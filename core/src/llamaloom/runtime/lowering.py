"""Each `nn` operation in ggml's own operations: the plain path, which every device can run."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import nn
from ..ggml.library import Handle
from ..ggml.types import F32, I32
from ..nn import Tensor
from .graph import Graph

Rule = Callable[..., Any]
"""A function of the graph, an operation, and what the operation's inputs became."""
_Rule = TypeVar("_Rule", bound=Rule)
_ROPE_INTERLEAVED, _ROPE_HALVES = 0, 2
_MOST_ADDED_EXPERTS = 32


@dataclass
class Deferred:
    """An operation that a later one may fuse with itself. It is built for those that do not."""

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
    """Marks a rule that settles its inputs itself."""
    rule.takes_deferred = True  # type: ignore[attr-defined]
    return rule


def apply(rule: Rule, g: Graph, node: Tensor, inputs: Iterable[Any]) -> Any:
    return rule(g, node, *(inputs if hasattr(rule, "takes_deferred") else map(settle, inputs)))


def lower(
    g: Graph,
    operations: Iterable[Tensor],
    rules: Mapping[str, Rule],
    spans: dict[Tensor, range] | None = None,
) -> dict[Tensor, Any]:
    """What each operation becomes. Some of it is deferred. `spans` gets its tensors' numbers."""
    values: dict[Tensor, Any] = {}
    for node in operations:
        start = 0 if spans is None else g.count
        values[node] = apply(rules[node.op], g, node, [values[x] for x in node.inputs])
        if spans is not None:
            spans[node] = range(start, g.count)
    return values


def _product(g: Graph, op: str, weight: nn.Weight, *inputs: Handle) -> Handle:
    product = g.op(op, g.stored(weight), *inputs)
    return g.in_f32(product) if weight in g.exact_sums else product


def linear(g: Graph, layer: nn.Linear, x: Handle) -> Handle:
    y = _product(g, "mul_mat", layer.weight, x)
    return y if layer.bias is None else g.op("add", y, g.stored(layer.bias))


def expert_product(g: Graph, node: Tensor, layer: nn.Experts, x: Handle, chosen: Handle) -> Handle:
    tokens, *used, width = node.inputs[0].shape
    x = g.reshape(x, (tokens, math.prod(used), width))
    return _product(g, "mul_mat_id", layer.weight, x, chosen)


def _gate(g: Graph, node: Tensor, x: Handle) -> Handle:
    return g.op("swiglu_split", *(linear(g, layer, x) for layer in node.subject))


def _expert_gate(g: Graph, node: Tensor, x: Handle, chosen: Handle) -> Handle:
    # CUDA fuses the three only if both products have the very same input.
    x = g.reshape(x, (node.shape[0], 1, node.inputs[0].shape[-1]))
    both = (_product(g, "mul_mat_id", layer.weight, x, chosen) for layer in node.subject)
    return g.op("swiglu_split", *both)


def _choose(g: Graph, node: Tensor, scores: Handle) -> Handle:
    return g.reshape(g.op("argsort_top_k", scores, node.shape[1]), node.shape)


def _blend(g: Graph, node: Tensor, each: Handle, scores: Handle, chosen: Handle) -> Handle:
    tokens, used, width = node.inputs[0].shape
    best = g.op("get_rows", g.reshape(scores, (*node.inputs[1].shape, 1)), chosen)
    shares = g.op("soft_max_ext", g.reshape(best, (tokens, used)), None, 1, 0)
    weighted = g.op("mul", each, g.reshape(shares, (tokens, used, 1)))
    if g.on_gpus and 1 < used <= _MOST_ADDED_EXPERTS:  # Metal has no repeat_back.
        parts = [
            g.view(weighted, node.shape, (used * width,), offset=n * width) for n in range(used)
        ]
        return functools.reduce(functools.partial(g.op, "add"), parts)
    # Sums over the experts.
    return g.reshape(g.op("repeat_back", weighted, g.tensor(F32, (tokens, 1, width))), node.shape)


def _rms_norm(g: Graph, node: Tensor, x: Handle) -> Handle:
    norm: nn.RMSNorm = node.subject
    return g.op("mul", g.op("rms_norm", x, norm.epsilon), g.stored(norm.weight))


def _unit_length(g: Graph, node: Tensor, x: Handle) -> Handle:
    # ggml's own l2_norm takes epsilon as a least length, which is not the same for short vectors.
    width = node.shape[-1]
    return g.op("scale", g.op("rms_norm", x, node.subject / width), width**-0.5)


def _slice(g: Graph, node: Tensor, x: Handle) -> Handle:
    *outer, width = node.inputs[0].shape
    part = g.view(x, (math.prod(outer), node.shape[-1]), (width,), offset=node.subject)
    return g.reshape(part, node.shape)


def _rope(g: Graph, node: Tensor, x: Handle, positions: Handle) -> Handle:
    return rotate(g, node.subject, x, positions, interleaved=node.subject.interleaved)


def rotate(g: Graph, rope: nn.Rope, x: Handle, positions: Handle, *, interleaved: bool) -> Handle:
    return g.op(
        "rope_ext",
        x,
        positions,
        g.stored(rope.weight) if rope.weight else None,
        rope.size,
        _ROPE_INTERLEAVED if interleaved else _ROPE_HALVES,
        rope.trained_context,
        rope.base,
        1 / rope.stretch,
        rope.yarn_mix,
        rope.magnitude,
        *rope.yarn_betas,
    )


def _select(g: Graph, node: Tensor, x: Handle) -> Handle:
    rows = g.step_input("outputs", I32, node.shape[:1], lambda step: step.outputs)
    flat = g.reshape(x, (node.inputs[0].shape[0], math.prod(node.shape[1:])))
    return g.reshape(g.op("get_rows", flat, rows), node.shape)


RULES: dict[str, Rule] = {
    "tokens": lambda g, node: g.step_input("tokens", I32, node.shape, lambda s: s.tokens),
    "positions": lambda g, node: g.step_input("positions", I32, node.shape, lambda s: s.positions),
    "segments": lambda g, node: g.step_input("segments", I32, node.shape, lambda s: s.segments),
    "embed": lambda g, node, tokens: g.op("get_rows", g.stored(node.subject.weight), tokens),
    "add": lambda g, node, a, b: g.op("add", a, b),
    "multiply": lambda g, node, a, b: g.op("mul", a, b),
    "add_weight": lambda g, node, x: g.op("add", x, g.stored(node.subject)),
    "multiply_weight": lambda g, node, x: g.op("mul", x, g.stored(node.subject)),
    "each": lambda g, node, x: g.op(node.subject, x),
    "gelu": lambda g, node, x: g.op("gelu_erf", x),
    "standardize": lambda g, node, x: g.op("norm", x, node.subject),
    "unit_length": _unit_length,
    "slice": _slice,
    "scale": lambda g, node, x: g.op("scale", x, node.subject),
    "reshape": lambda g, node, x: g.reshape(x, node.shape),
    "project": lambda g, node, x: [linear(g, layer, x) for layer in node.subject],
    "part": lambda g, node, parts: parts[node.subject],
    "gate": _gate,
    "choose": _choose,
    "expert_gate": _expert_gate,
    "experts": lambda g, node, x, chosen: expert_product(g, node, node.subject, x, chosen),
    "blend": _blend,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "select": _select,
}
