"""The first OLMo: Llama with norms that have no weights, and clipped queries, keys and values."""

from typing import Any, ClassVar

from llamaloom import nn


class ClippedConfig(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"layer_norm_eps": 1e-5}

    clip: float = nn.key("attention.clamp_kqv", hf="clip_qkv", default=0.0, ge=0)


class ClippedAttention(nn.SelfAttention):
    def __init__(self, c: ClippedConfig, rope: nn.Rope | None, **options: Any) -> None:
        super().__init__(c, rope, **options)
        self._clip = c.clip

    def mix(self, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        if self._clip:
            q, k, v = (nn.clamp(one, -self._clip, self._clip) for one in (q, k, v))
        return super().mix(q, k, v, positions)


class Norm(nn.LayerNorm):
    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return nn.layer_norm(x, self.epsilon)


class Config(ClippedConfig):
    def norm(self, width: int = 0) -> Norm:
        return Norm(self.epsilon)


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("OlmoForCausalLM", "OLMoForCausalLM")

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, ClippedAttention(c, self.rope_freqs), nn.GatedMLP(c))
