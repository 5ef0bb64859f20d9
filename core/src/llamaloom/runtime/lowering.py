"""Each `nn` operation in ggml's own operations: the plain path, which every device can run."""

import math
from collections.abc import Callable
from typing import Any

from .. import nn
from ..ggml.library import Handle
from ..ggml.types import I32
from ..nn import Tensor
from .graph import Graph

_ROPE_INTERLEAVED, _ROPE_HALVES = 0, 2


def _linear(g: Graph, layer: nn.Linear, x: Handle) -> Handle:
    y = g.op("mul_mat", g.stored(layer.weight), x)
    return y if layer.bias is None else g.op("add", y, g.stored(layer.bias))


def _gate(g: Graph, node: Tensor, x: Handle) -> Handle:
    gate, up = node.subject
    return g.op("swiglu_split", _linear(g, gate, x), _linear(g, up, x))


def _rms_norm(g: Graph, node: Tensor, x: Handle) -> Handle:
    norm: nn.RMSNorm = node.subject
    return g.op("mul", g.op("rms_norm", x, norm.epsilon), g.stored(norm.weight))


def _rope(g: Graph, node: Tensor, x: Handle, positions: Handle) -> Handle:
    rope: nn.Rope = node.subject
    return g.op(
        "rope_ext",
        x,
        positions,
        g.stored(rope.weight) if rope.weight else None,
        rope.size,
        _ROPE_INTERLEAVED if rope.interleaved else _ROPE_HALVES,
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


RULES: dict[str, Callable[..., Any]] = {
    "tokens": lambda g, node: g.step_input("tokens", I32, node.shape, lambda s: s.tokens),
    "positions": lambda g, node: g.step_input("positions", I32, node.shape, lambda s: s.positions),
    "embed": lambda g, node, tokens: g.op("get_rows", g.stored(node.subject.weight), tokens),
    "add": lambda g, node, a, b: g.op("add", a, b),
    "multiply": lambda g, node, a, b: g.op("mul", a, b),
    "scale": lambda g, node, x: g.op("scale", x, node.subject),
    "reshape": lambda g, node, x: g.reshape(x, node.shape),
    "project": lambda g, node, x: [_linear(g, layer, x) for layer in node.subject],
    "part": lambda g, node, parts: parts[node.subject],
    "gate": _gate,
    "rms_norm": _rms_norm,
    "rope": _rope,
    "select": _select,
}
"""By operation: a function of the graph, the operation, and what its inputs became."""
