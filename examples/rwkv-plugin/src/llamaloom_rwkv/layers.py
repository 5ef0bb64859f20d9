"""What RWKV-4 needs and `nn` lacks: one operation and two recurrent layers."""

from llamaloom import nn


def same_shapes(a: nn.Tensor, b: nn.Tensor) -> tuple[int, ...]:
    nn.require(a.shape == b.shape, "a maximum", a, b)
    return a.shape


@nn.operation(same_shapes, row_wise=True)
def maximum(a: nn.Tensor, b: nn.Tensor) -> nn.Tensor:
    greater = nn.ggml("step", a - b)
    return greater * a + (1 - greater) * b


class WKV(nn.Recurrent):
    """A decaying average of the values, weighted by exp(key).

    The state is its numerator and denominator, both divided by exp(peak), and that peak.
    """

    flat = True

    def __init__(self, width: int) -> None:
        self.time_decay, self.time_first = nn.Weight(width), nn.Weight(width)
        self.state_shape = (3 * width,)

    def __call__(self, k: nn.Tensor, v: nn.Tensor) -> nn.Tensor:
        return self.recur(v.shape, k, v, -nn.exp(self.time_decay))

    def step(self, state: nn.Tensor, *inputs: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        k, v, decay = inputs
        above, below, peak = state.split(*[k.shape[1]] * 3)
        peak = peak - 1e30 * (1 - nn.ggml("step", below))  # A new state is zeros, and has no peak.

        def with_token(past: nn.Tensor, key: nn.Tensor) -> tuple[nn.Tensor, ...]:
            top = maximum(past, key)
            old, new = nn.exp(past - top), nn.exp(key - top)
            return old * above + new * v, old * below + new, top

        numerator, denominator, _ = with_token(peak, k + self.time_first)
        above, below, peak = with_token(peak + decay, k)
        return numerator / denominator, nn.join(nn.join(above, below), peak)


class TokenShift(nn.Recurrent):
    """Gives each token the input of the token before it, for all tokens at once."""

    def __init__(self, width: int) -> None:
        self.state_shape = (1, width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.recur(x.shape, x)

    def advance(self, state: nn.Tensor, x: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        series = nn.ggml("concat", state, x, 1)
        return series[:, :-1], series[:, -1:]
