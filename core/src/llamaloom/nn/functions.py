"""Operations that have no weights."""

from .tensor import Tensor


def sigmoid(x: Tensor) -> Tensor:
    return _each("sigmoid", x)


def silu(x: Tensor) -> Tensor:
    return _each("silu", x)


def softplus(x: Tensor) -> Tensor:
    return _each("softplus", x)


def tanh(x: Tensor) -> Tensor:
    return _each("tanh", x)


def gelu(x: Tensor) -> Tensor:
    """The exact form, with the error function."""
    return Tensor("gelu", (x,), x.shape)


def unit_length(x: Tensor, epsilon: float) -> Tensor:
    """x / sqrt(sum(x * x) + epsilon), along the last axis."""
    return Tensor("unit_length", (x,), x.shape, epsilon)


def _each(function: str, x: Tensor) -> Tensor:
    return Tensor("each", (x,), x.shape, function)
