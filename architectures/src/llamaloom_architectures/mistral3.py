"""Ministral 3 and Devstral 2: Llama, with queries that grow beyond the trained context."""

import math
from collections.abc import Mapping
from typing import Any

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_windows = True

    growth: float = nn.key("attention.temperature_scale", default=0.0)
    yarn_slope: float = nn.key("rope.scaling.yarn_log_multiplier", default=0.0, ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        rope = nn.hf_rope(hf_config)
        return super().hf_settings(hf_config) | {
            "growth": rope.get("llama_4_scaling_beta", 0.0),
            "rope_trained_context": rope["original_max_position_embeddings"],
        }


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope)
        self._temperature = nn.AttentionTemperature(c.growth, rope.trained_context)

    def rotate(
        self, q: nn.Tensor, k: nn.Tensor, positions: nn.Tensor
    ) -> tuple[nn.Tensor, nn.Tensor]:
        q, k = super().rotate(q, k, positions)
        return self._temperature(q, positions), k


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("Ministral3ForCausalLM", "Mistral3ForConditionalGeneration")

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return "kv_lora_rank" not in hf_config  # That is Mistral Small 4.

    def begin(self, c: Config) -> None:
        super().begin(c)
        rope = self.rope_freqs
        rope.magnitude /= 1 + 0.1 * c.yarn_slope * math.log(rope.stretch)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, Attention(c, self.rope_freqs), nn.GatedMLP(c))
