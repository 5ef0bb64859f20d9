"""Operations that have no weights."""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .ggml_shapes import Shape
from .tensor import (
    Operand,
    Operation,
    Tensor,
    elementwise,
    ggml,
    inner_axis,
    operation,
    require,
    view,
)

Gating = Literal["silu", "gelu", "gelu_tanh"] | Callable[[Tensor, Tensor], Tensor]
"""A gated MLP's activation by name, or a function of its gate and its up projection."""
_GATES = {"silu": "swiglu_split", "gelu": "geglu_erf_split", "gelu_tanh": "geglu_split"}

# A batch's inputs, which take the number of tokens.
token_ids, position_ids, segment_ids = (
    Operation(name, lambda tokens: (tokens,), integers=True)
    for name in ("tokens", "positions", "segments")
)
of_positions = Operation("by_position", lambda tokens, function: (tokens, 1, 1))

relu, sigmoid, silu = map(elementwise, ("relu", "sigmoid", "silu"))
softplus, tanh, sin, cos = map(elementwise, ("softplus", "tanh", "sin", "cos"))
gelu = elementwise("gelu", "gelu_erf")
"""The exact GELU, with the error function."""
gelu_tanh = elementwise("gelu_tanh", "gelu")
"""GELU's tanh approximation, which GPT-2 and Gemma use."""


def _gate_shape(gate: Tensor, up: Tensor, *_: Any) -> Shape:
    require(gate.shape == up.shape, "a gate", gate, up)
    return gate.shape


@operation(_gate_shape, row_wise=True)
def _glu(gate: Tensor, up: Tensor, function: str, *settings: float) -> Tensor:
    return ggml(function, gate, up, *settings)


def gated(gate: Tensor, up: Tensor, activation: Gating = "silu") -> Tensor:
    """activation(gate) * up."""
    if callable(activation):
        return activation(gate, up)
    require(activation in _GATES, f"a gate of {activation}", gate, up)
    return _glu(gate, up, _GATES[activation])


def clamped_gate(gate: Tensor, up: Tensor, *, slope: float, limit: float) -> Tensor:
    """g * sigmoid(slope * g) * (u + 1), where g is at most `limit`, and u is within it."""
    return _glu(gate, up, "swiglu_oai", slope, limit)


def clamped_silu(limit: float, *, after: bool = False) -> Gating:
    """silu(gate) * up, with `up` within `limit`, and the gate at most that. 0 is no limit.

    The gate is clamped before its activation, or else `after` it.
    """

    def gating(gate: Tensor, up: Tensor) -> Tensor:
        up = clamp(up, -limit, limit)
        if after:
            return clamp(silu(gate), -math.inf, limit) * up
        return gated(clamp(gate, -math.inf, limit), up)

    return gating if limit > 0 else "silu"


def _join_shape(first: Tensor, second: Tensor) -> Shape:
    require(len(first.shape) > 1 and first.shape[:-1] == second.shape[:-1], "a join", first, second)
    return (*first.shape[:-1], first.shape[-1] + second.shape[-1])


@operation(_join_shape, row_wise=True)
def join(first: Tensor, second: Tensor) -> Tensor:
    """Concatenate along the last axis."""
    return ggml("concat", first, second, 0)


def relu_squared(x: Tensor) -> Tensor:
    """max(x, 0) ** 2."""
    return relu(x) * x


@operation(row_wise=True)
def clamp(x: Tensor, low: float, high: float) -> Tensor:
    """Each value, or the nearer bound if it is outside them. A bound may be infinite."""
    return ggml("clamp", x, low, high)


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """cap * tanh(x / cap), or x if `cap` is 0."""
    return tanh(x / cap) * cap if cap else x


def normalized_shape(x: Tensor, *_: Any) -> Shape:
    inner_axis(x, -1, "a normalization")
    return x.shape


@operation(normalized_shape, row_wise=True)
def softmax(x: Tensor) -> Tensor:
    return ggml("soft_max", x)


@operation(normalized_shape, row_wise=True)
def rms_norm(x: Tensor, epsilon: float) -> Tensor:
    """RMSNorm with no weight."""
    return ggml("rms_norm", x, epsilon)


@operation(normalized_shape, row_wise=True)
def layer_norm(x: Tensor, epsilon: float) -> Tensor:
    """LayerNorm with no weight."""
    return ggml("norm", x, epsilon)


@operation(normalized_shape, row_wise=True)
def unit_length(x: Tensor, epsilon: float) -> Tensor:
    """x / sqrt(sum(x * x) + epsilon), along the last axis."""
    # ggml's own l2_norm takes epsilon as a least length, which is not the same for short vectors.
    return ggml("scale", ggml("rms_norm", x, epsilon / x.shape[-1]), x.shape[-1] ** -0.5)


def _sum_shape(x: Tensor, axis: int, keepdims: bool) -> Shape:
    axis = inner_axis(x, axis, "a sum")
    return (*x.shape[:axis], *([1] if keepdims else []), *x.shape[axis + 1 :]) or (1,)


@operation(_sum_shape, row_wise=True)
def _sum(x: Tensor, axis: int, keepdims: bool) -> Tensor:
    axis %= len(x.shape)
    rows = view(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))).mT
    return view(ggml("sum_rows", rows), _sum_shape(x, axis, keepdims))


def sum(x: Operand, axis: int = -1, *, keepdims: bool = False) -> Tensor:
    """The sum along one axis, which is not that of the tokens."""
    return _sum(x, axis, keepdims)


def mean(x: Operand, axis: int = -1, *, keepdims: bool = False) -> Tensor:
    """The mean along one axis, which is not that of the tokens."""
    return _sum(x, axis, keepdims) / x.shape[axis]


def by_position(
    positions: Tensor, function: Callable[[NDArray[np.int32]], NDArray[np.floating]]
) -> Tensor:
    """A number for each token, as (tokens, 1, 1). Give the same function for every layer."""
    require(positions.op is position_ids, "a function of positions", positions)
    return of_positions(positions.shape[0], function)


text_shares = Operation("text_shares", lambda tokens: (tokens, tokens))
"""1 / length where two tokens are of one text, and otherwise 0."""


def text_mean(x: Tensor) -> Tensor:
    """For an encoder: each row becomes the mean of the rows of its text."""
    require(len(x.shape) == 2, "a mean over texts", x)
    return ggml("mul_mat", ggml("transpose", x), text_shares(x.shape[0]))
