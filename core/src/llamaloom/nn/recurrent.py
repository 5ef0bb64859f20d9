"""Recurrent layers, which keep a state of fixed size in place of a KV cache."""

import math
from collections.abc import Callable
from typing import Any

from .ggml_shapes import Shape
from .module import Module
from .tensor import ForwardError, Operand, Operation, Tensor, Weight, ggml, require, view

recurrence = Operation("recur", lambda layer, shape, *inputs: shape, stores=True)
"""A recurrent layer's result and its new states. The runtime lowers it with `Recurrent.advance`."""
recurrence_result = Operation("recurred")


class Recurrent(Module):
    """The base of recurrent layers. Each has a state for each sequence, which starts as zeros.

    A subclass sets `state_shape`, defines `step` or `advance`, and calls `recur` once in a forward
    pass. Core batches, caches and saves the states.
    """

    state_shape: Shape
    """The shape of one sequence's state, with up to three axes."""

    @property
    def state_size(self) -> int:
        """The number of F32 values in one state."""
        shape = getattr(self, "state_shape", ())
        if not (isinstance(shape, tuple) and 0 < len(shape) <= 3 and min(shape) > 0):
            raise ForwardError(f"{type(self).__name__}.state_shape must be 1 to 3 positive sizes.")
        return math.prod(shape)

    def recur(self, shape: Shape, *inputs: Operand) -> Tensor:
        """Run the layer over each sequence's tokens, for a result of this shape."""
        if not all(isinstance(one, Operand) for one in inputs):
            raise ForwardError("recur takes only tensors and weights. Keep numbers on the layer.")
        whole = recurrence(self, shape, *inputs)
        rows = [x.shape for x in whole.inputs if not x.is_constant]
        fits = bool(rows) and all(len(one) <= 3 and one[0] == shape[0] for one in (shape, *rows))
        require(fits, f"a {type(self).__name__}, with up to 3 axes and tokens first,", *inputs)
        return recurrence_result(whole)

    def step(self, state: Tensor, /, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The result and the new state for one token. The first axis counts sequences."""
        raise ForwardError(f"{type(self).__name__} must define `step` or `advance`.")

    def advance(self, state: Tensor, /, *inputs: Any) -> tuple[Tensor, Tensor]:
        """The results and the last state for inputs of (sequences, tokens, ...).

        By default it repeats `step`, so the graph grows with the tokens. Weights come unchanged.
        """
        results = []
        for token in range(next(x.shape[1] for x in inputs if not x.is_constant)):
            result, state = self.step(state, *(x if x.is_constant else x[:, token] for x in inputs))
            results.append(result[:, None])
        return concatenate(results, axis=1), state


def concatenate(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate in halves, so that a value is copied only log(parts) times."""
    if not (half := len(parts) // 2):
        return parts[0]
    halves = concatenate(parts[:half], axis), concatenate(parts[half:], axis)
    return ggml("concat", *halves, len(parts[0].shape) - 1 - axis)


def _unpack(both: Tensor, result: Shape, state: Shape) -> tuple[Tensor, Tensor]:
    """ggml's recurrent functions give the results and then the states, in one tensor."""
    return view(both, result), view(both, state, (), math.prod(result))


class Convolution(Recurrent):
    """A causal depthwise convolution over the last `size` tokens.

    An `activation` that is given here, and not applied afterwards, can be fused with it. With
    `squeezed=False`, files have its weight as PyTorch does: (width, 1, size).
    """

    def __init__(
        self,
        width: int,
        size: int,
        *,
        activation: Callable[[Tensor], Tensor] | None = None,
        squeezed: bool = True,
    ) -> None:
        self.width, self.size, self.activation = width, size, activation
        self.weight = Weight(*((width, size) if squeezed else (width, 1, size)), exact=True)
        self.bias: Weight | None = Weight(width, optional=True)
        self.state_shape = width, size - 1

    def __call__(self, x: Tensor) -> Tensor:
        width, size = self.width, self.size
        require(x.shape[1:] == (width,) and size > 1, f"a convolution of {width} by {size}", x)
        return self.recur(x.shape, x)

    def advance(self, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        series = ggml("concat", state, x.mT, 0)
        weight = self.weight if len(self.weight.shape) == 2 else self.weight.reshape(self.width, -1)
        mixed = ggml("ssm_conv", series, weight)
        mixed = mixed + self.bias if self.bias else mixed
        return self.activation(mixed) if self.activation else mixed, series[..., x.shape[1] :]


class DeltaRule(Recurrent):
    """Gated DeltaNet's linear attention. Each head has a matrix S, and for each token:

        S = exp(decay) S;   S = S + rate (v - S k) k';   result = S q / sqrt(head_size)

    Head h takes its query and key from head h % key_heads. In Kimi Delta Attention (KDA), each
    column of S has a decay of its own.
    """

    def __init__(self, heads: int, key_heads: int, head_size: int) -> None:
        self.heads, self.key_heads, self.head_size = heads, key_heads, head_size
        self.state_shape = heads, head_size, head_size

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, *, decay: Tensor, rate: Tensor) -> Tensor:
        """The result is (tokens, heads, head_size), like `v`.

        `rate` is (tokens, heads). So is `decay`, or for KDA it is like `v`.
        """
        tokens, inputs = v.shape[0], (q, k, v, decay, rate)
        fits = (
            q.shape == k.shape == (tokens, self.key_heads, self.head_size)
            and v.shape == (tokens, self.heads, self.head_size)
            and rate.shape == (tokens, self.heads)
            and decay.shape in (rate.shape, v.shape)
            and self.heads % self.key_heads == 0
        )
        require(fits, f"the delta rule with {self.heads} and {self.key_heads} heads", *inputs)
        return self.recur(v.shape, *inputs)

    def advance(self, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _unpack(delta_net(state, *inputs), inputs[2].shape, state.shape)


def delta_net(state: Tensor, *inputs: Tensor, kept: int = 1) -> Tensor:
    """ggml's delta rule: the results, and then the last `kept` states, newest first."""
    q, k, v, decay, rate = inputs
    decay = decay if decay.shape == v.shape else decay[..., None]
    return ggml("gated_delta_net", q, k, v, decay, rate[..., None], state, kept)


class Scan(Recurrent):
    """Mamba's selective scan. Each value x of a head has a vector s, and for each token:

        t = softplus(step);   s = exp(t rates) s + t x b;   result = s . c

    Heads that are next to each other share their b and c.
    """

    def __init__(self, heads: int, head_size: int, size: int) -> None:
        self.heads, self.head_size, self.size = heads, head_size, size
        self.state_shape = heads, head_size, size

    def __call__(self, x: Tensor, step: Tensor, b: Tensor, c: Tensor, *, rates: Operand) -> Tensor:
        """`x` and the result are (tokens, heads, head_size), `b` and `c` (tokens, groups, size).

        `step` is (tokens, heads). `rates` is (heads, size), or (heads, 1).
        """
        tokens = x.shape[0]
        fits = (
            x.shape == (tokens, self.heads, self.head_size)
            and step.shape == (tokens, self.heads)
            and b.shape == c.shape == (tokens, b.shape[1], self.size)
            and self.heads % b.shape[1] == 0
            and rates.shape in ((self.heads, self.size), (self.heads, 1))
        )
        require(fits, f"a scan of {self.heads} heads", x, step, b, c)
        return self.recur(x.shape, x, step, rates, b, c)

    def advance(self, state: Tensor, x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        return _unpack(ggml("ssm_scan", state, x, *others), x.shape, state.shape)
