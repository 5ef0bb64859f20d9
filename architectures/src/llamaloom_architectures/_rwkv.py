"""What RWKV 6 and 7 share: a token is mixed with the one before it, and nothing attends."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from llamaloom import nn


class Config(nn.Config):
    harmless_keys = ("attention.head_count", "attention.head_count_kv")
    hf_defaults: ClassVar = {"max_position_embeddings": 1 << 20}

    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size", gt=0, le=1 << 24)
    epsilon: float = nn.key(
        "attention.layer_norm_epsilon", hf=("layer_norm_epsilon", "norm_eps"), ge=0, le=1
    )
    head_size: Literal[64, 128] = nn.key("wkv.head_size", hf=("head_size", "head_dim"))
    shifts: Literal[2] = nn.key("token_shift_count", default=2)

    @model_validator(mode="after")
    def _check_heads(self) -> "Config":
        if self.width % self.head_size:
            raise ValueError(f"{self.width} values do not make heads of {self.head_size}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        """Its `max_position_embeddings` is only the length that it was trained on."""
        return super().hf_settings(hf_config) | {"context_length": 1 << 20}

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.width, self.epsilon)


class WKV(nn.Recurrent):
    """One of ggml's two WKV functions. Each head's state is a square matrix."""

    def __init__(self, c: Config, function: str) -> None:
        self.function, self.size = function, c.head_size
        self.state_shape = (c.width * c.head_size,)

    def __call__(self, *inputs: Any) -> nn.Tensor:
        return self.recur(inputs[0].shape, *inputs)

    def advance(self, state: nn.Tensor, *inputs: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        sequences, tokens, width = shape = inputs[0].shape
        rows = sequences * tokens, width // self.size, self.size
        parts = (x if x.is_constant else nn.view(x, rows) for x in inputs)
        both = nn.ggml(self.function, *parts, state)
        return nn.view(both, shape), nn.view(both, state.shape, (), math.prod(shape))


class GroupNorm(nn.Module):
    """LayerNorm of each head."""

    def __init__(self, c: Config) -> None:
        self.weight, self.bias, self.size = nn.Weight(c.width), nn.Weight(c.width), c.head_size

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return nn.layer_norm(x.split_heads(self.size), 64e-5).join_heads() * self.weight + self.bias


class ChannelMix(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        self.channel_mix_lerp_k = nn.Scale(c.width)
        self.channel_mix_key = nn.Linear(c.width, c.hidden_width)
        self.channel_mix_value = nn.Linear(c.hidden_width, c.width)

    def __call__(self, x: nn.Tensor, change: nn.Tensor) -> nn.Tensor:
        hidden = self.channel_mix_key(x + self.channel_mix_lerp_k(change))
        return self.channel_mix_value(nn.relu_squared(hidden))


class Block(nn.Module):
    """Both mixers get a token's input, and the `change` from it to the previous token's."""

    def __init__(
        self,
        c: Config,
        time_mix: Callable[..., nn.Tensor],
        channel_mix: ChannelMix,
        scale: float = 1,
    ) -> None:
        self.attn_norm, self.time_shift, self.time_mix = c.norm(), nn.Delay(c.width, 1), time_mix
        self.attn_norm_2, self.channel_shift = c.norm(), nn.Delay(c.width, 1)
        self.channel_mix, self.scale = channel_mix, scale

    def __call__(self, x: nn.Tensor, shared: Any) -> nn.Tensor:
        normed = self.attn_norm(x)
        x = x + self.time_mix(normed, self.time_shift(normed) - normed, shared)
        normed = self.attn_norm_2(x)
        return (x + self.channel_mix(normed, self.channel_shift(normed) - normed)) * self.scale


class Model(nn.Decoder):
    def begin(self, c: Config) -> None:
        self.token_embd_norm = c.norm()

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return self.token_embd_norm(super().embed(batch))
