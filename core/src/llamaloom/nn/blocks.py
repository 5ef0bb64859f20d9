"""Transformer blocks: the ways to arrange a token mixer, an MLP and their norms."""

from collections.abc import Callable

from .config import DecoderConfig
from .module import Module
from .tensor import Tensor

Mixer = Callable[[Tensor, Tensor], Tensor]
"""A flat module, such as self-attention, that takes hidden states and positions."""
FeedForward = Callable[[Tensor], Tensor]


class Block(Module):
    """A pre-norm block. `second` names the MLP's norm, and `scale` multiplies each branch."""

    def __init__(
        self,
        c: DecoderConfig,
        mixer: Mixer,
        mlp: FeedForward,
        *,
        second: str = "ffn_norm",
        scale: float = 1.0,
    ) -> None:
        self.attn_norm = c.norm()
        self.mixer = mixer
        setattr(self, second, c.norm())
        self.mlp = mlp
        self._second, self._scale = second, scale

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x + self.mixer(self.attn_norm(x), positions) * self._scale
        # In this order, a GPU fuses the sum with a shared expert's.
        return self.mlp(getattr(self, self._second)(x)) * self._scale + x


class SandwichBlock(Module):
    """A block with a norm before and after both the mixer and the MLP, as in Gemma 2."""

    def __init__(self, c: DecoderConfig, mixer: Mixer, mlp: FeedForward) -> None:
        self.attn_norm, self.mixer, self.post_attention_norm = c.norm(), mixer, c.norm()
        self.ffn_norm, self.mlp, self.post_ffw_norm = c.norm(), mlp, c.norm()

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x + self.post_attention_norm(self.mixer(self.attn_norm(x), positions))
        return x + self.post_ffw_norm(self.mlp(self.ffn_norm(x)))


class ParallelBlock(Module):
    """A block whose mixer and MLP run in parallel, on one norm of the input."""

    def __init__(self, c: DecoderConfig, mixer: Mixer, mlp: FeedForward) -> None:
        self.attn_norm, self.mixer, self.mlp = c.norm(), mixer, mlp

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        normed = self.attn_norm(x)
        return x + self.mixer(normed, positions) + self.mlp(normed)


class PostNormBlock(Module):
    """A post-norm block, with a norm after each residual sum, as in BERT."""

    def __init__(self, c: DecoderConfig, mixer: Mixer, mlp: FeedForward) -> None:
        self.mixer, self.attn_output_norm = mixer, c.norm()
        self.mlp, self.layer_output_norm = mlp, c.norm()

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        x = self.attn_output_norm(x + self.mixer(x, positions))
        return self.layer_output_norm(x + self.mlp(x))
