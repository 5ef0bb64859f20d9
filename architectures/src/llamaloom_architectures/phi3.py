"""Phi-3 to Phi-4: fused projections, and LongRoPE."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


def long_rope_settings(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    rope = nn.hf_rope(hf_config)
    if rope["rope_type"] not in ("longrope", "su"):
        return {}
    trained = rope["original_max_position_embeddings"]
    stretch = max(rope.get("factor", hf_config["max_position_embeddings"] / trained), 1)
    magnitude = rope.get("attention_factor", math.sqrt(1 + math.log(stretch, trained)))
    return {"rope_trained_context": trained, "rope_magnitude": magnitude}


class Config(nn.DecoderConfig):
    hf_windows = True
    hf_ropes = ("default", "longrope", "su")

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | long_rope_settings(hf_config)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Phi3ForCausalLM",)
    hf_names: ClassVar = {**nn.DECODER_NAMES, "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj"}

    def begin(self, c: Config) -> None:
        self.rope_freqs = nn.LongRope(c)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.FusedMLP(c))
