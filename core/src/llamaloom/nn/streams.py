"""Hyper-connections: several residual streams, as one tensor of (tokens, streams, width)."""

from collections.abc import Callable
from typing import Literal

from .blocks import Mixer
from .config import DecoderConfig, key
from .functions import rms_norm, sigmoid
from .ggml_shapes import Shape
from .layers import Linear, Scale
from .module import Module
from .tensor import Tensor, ggml, operation, require


def _read_shape(streams: Tensor, shares: Tensor) -> Shape:
    fits = len(streams.shape) == 3 and shares.shape in (streams.shape, streams.shape[:2])
    require(fits, "a read of streams", streams, shares)
    return streams.shape[::2]


@operation(_read_shape, row_wise=True)
def read_streams(streams: Tensor, shares: Tensor) -> Tensor:
    """The streams' weighted sum. `shares` is (tokens, streams), or has one for each value."""
    if shares.shape == streams.shape:
        streams, shares = streams * shares, ggml("fill", shares[..., 0], 1)
    return ggml("dsv4_hc_pre", streams, shares)


def _write_shape(streams: Tensor, y: Tensor, shares: Tensor, mixing: Tensor) -> Shape:
    return ggml("dsv4_hc_post", y, streams, shares, mixing).shape


@operation(_write_shape, row_wise=True)
def write_streams(streams: Tensor, y: Tensor, shares: Tensor, mixing: Tensor) -> Tensor:
    """Stream j becomes shares[j] * y, plus the sum of mixing[i, j] * stream i."""
    return ggml("dsv4_hc_post", y, streams, shares, mixing)


@operation(lambda *arguments: ggml("dsv4_hc_comb", *arguments).shape, row_wise=True)
def _sinkhorn(mixes: Tensor, scale: Tensor, base: Tensor, epsilon: float, steps: int) -> Tensor:
    return ggml("dsv4_hc_comb", mixes, scale, base, epsilon, steps)


class HyperConfig(DecoderConfig):
    """The config of manifold-constrained hyper-connections (mHC)."""

    streams: Literal[4] = key("hyper_connection.count", hf="hc_mult")
    sinkhorn_steps: int = key(
        "hyper_connection.sinkhorn_iterations", hf="hc_sinkhorn_iters", gt=0, le=1000
    )
    hyper_epsilon: float = key("hyper_connection.epsilon", hf="hc_eps", ge=0, le=1)


class HyperConnection(Module):
    """mHC: each token's streams decide how a branch reads and writes them, and how they mix.

    Its weights are `name` with `_fn`, `_base` and `_scale`. The `last` one has only `read`.
    """

    flat = True

    def __init__(self, c: HyperConfig, name: str, *, last: bool = False) -> None:
        outputs = c.streams if last else (2 + c.streams) * c.streams
        parts = Linear(c.streams * c.width, outputs), Scale(outputs), Scale(1 if last else 3)
        for suffix, part in zip(("fn", "base", "scale"), parts, strict=True):
            setattr(self, f"{name}_{suffix}", part)
        self._config, self._parts = c, parts

    def __call__(self, streams: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """The streams after a branch, which takes and gives (tokens, width)."""
        c, (_, base, scale), mixes = self._config, self._parts, self._mixes(streams)
        y = branch(read_streams(streams, self._gates(mixes, 0) + c.hyper_epsilon))
        mixing = _sinkhorn(mixes, scale.weight, base.weight, c.hyper_epsilon, c.sinkhorn_steps)
        return write_streams(streams, y, 2 * self._gates(mixes, 1), mixing)

    def read(self, streams: Tensor) -> Tensor:
        """The streams as one, of (tokens, width)."""
        gates = self._gates(self._mixes(streams), 0)
        return read_streams(streams, gates + self._config.hyper_epsilon)

    def _mixes(self, streams: Tensor) -> Tensor:
        return self._parts[0](rms_norm(streams.join_heads(), self._config.epsilon))

    def _gates(self, mixes: Tensor, which: int) -> Tensor:
        (_, base, scale), count = self._parts, self._config.streams
        own = slice(which * count, (which + 1) * count)
        return sigmoid(mixes[:, own] * scale.weight[which : which + 1] + base.weight[own])


class HyperBlock(Module):
    """A pre-norm block with a `HyperConnection` in place of each residual sum."""

    def __init__(self, c: HyperConfig, mixer: Mixer, mlp: Callable[..., Tensor]) -> None:
        self.hc_attn, self.attn_norm, self.mixer = HyperConnection(c, "hc_attn"), c.norm(), mixer
        self.hc_ffn, self.ffn_norm, self.mlp = HyperConnection(c, "hc_ffn"), c.norm(), mlp

    def __call__(self, streams: Tensor, positions: Tensor, *for_mlp: Tensor) -> Tensor:
        streams = self.hc_attn(streams, lambda x: self.mixer(self.attn_norm(x), positions))
        return self.hc_ffn(streams, lambda x: self.mlp(self.ffn_norm(x), *for_mlp))
