"""The layers that model families share."""

from .module import Module, Weight
from .tensor import Tensor, require


class Embedding(Module):
    def __init__(self, vocab_size: int, width: int) -> None:
        self.weight = Weight(vocab_size, width)

    def __call__(self, tokens: Tensor) -> Tensor:
        require(tokens.op == "tokens", "an embedding, which takes the batch's tokens,", tokens)
        return Tensor("embed", (tokens,), (*tokens.shape, self.weight.shape[1]), self)


class Linear(Module):
    """x @ weight.T, plus a bias if the file has one."""

    def __init__(self, inputs: int, outputs: int, *, tied_to: Embedding | None = None) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.weight = Weight(outputs, inputs, tied_to=tied_to.weight if tied_to else None)
        self.bias: Weight | None = Weight(outputs, optional=True)

    def __call__(self, x: Tensor) -> Tensor:
        return project(x, self)[0]


def project(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    """Several projections of one input, which a backend may compute in one pass."""
    for layer in layers:
        require(x.shape[1:] == (layer.inputs,), f"a linear layer of {layer.inputs} inputs", x)
    tokens = x.shape[0]
    whole = Tensor("project", (x,), (tokens, sum(layer.outputs for layer in layers)), layers)
    return tuple(
        Tensor("part", (whole,), (tokens, layer.outputs), index)
        for index, layer in enumerate(layers)
    )


def gated_mlp(x: Tensor, gate: Linear, up: Linear, down: Linear) -> Tensor:
    """down(silu(gate(x)) * up(x))."""
    fits = x.shape[1:] == (gate.inputs,) and gate.weight.shape == up.weight.shape
    require(fits, f"a gate of {gate.weight.shape} with an up projection of {up.weight.shape}", x)
    return down(Tensor("gate", (x,), (x.shape[0], gate.outputs), (gate, up)))


class RMSNorm(Module):
    """Normalizes the last axis."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = Weight(width)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        fits = len(x.shape) > 1 and x.shape[-1:] == self.weight.shape
        require(fits, f"a norm of width {self.weight.shape[0]}", x)
        return Tensor("rms_norm", (x,), x.shape, self)


class Attention(Module):
    """Causal attention over all that each sequence has seen. Each instance has its own memory."""

    def __init__(
        self, heads: int, kv_heads: int, head_size: int, *, scale: float | None = None
    ) -> None:
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.scale = scale or head_size**-0.5

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Three of (tokens, heads, head_size) to (tokens, heads * head_size)."""
        tokens = q.shape[0]
        fits = (
            q.shape == (tokens, self.heads, self.head_size)
            and k.shape == v.shape == (tokens, self.kv_heads, self.head_size)
            and self.heads % self.kv_heads == 0
        )
        require(fits, f"attention with {self.heads} and {self.kv_heads} heads", q, k, v)
        memory = Tensor("remember", (k, v), k.shape, self)
        return Tensor("attend", (q, memory), (tokens, self.heads * self.head_size), self)
