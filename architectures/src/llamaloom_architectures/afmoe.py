"""Arcee's Trinity: gated attention, with RoPE only in the layers that have a window."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    hf_windows = True
    hf_defaults: ClassVar = {"mup_enabled": False, "route_norm": True}
    hf_requires: ClassVar = {
        **nn.MixtureConfig.hf_requires,
        "mup_enabled": (True,),
        "score_func": ("sigmoid",),
    }

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    dense_layers: int = nn.key("leading_dense_block_count", hf="num_dense_layers", default=0, ge=0)
    shared_experts: int = nn.key("expert_shared_count", hf="num_shared_experts", ge=0)
    normalize: bool = nn.key("expert_weights_norm", hf="route_norm", default=False)
    routed_scale: float = nn.key("expert_weights_scale", hf="route_scale", default=1)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        period = hf_config.get("global_attn_every_n_layers", 4)
        return super().hf_settings({"sliding_window_pattern": period, **hf_config})


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("AfmoeForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_gate="self_attn.gate_proj",
            ffn_norm="pre_mlp_layernorm",
            post_ffw_norm="post_mlp_layernorm",
            ffn_gate_inp="mlp.router.gate",
            exp_probs_b__bias="mlp.expert_bias",
        ),
    }

    def block(self, c: Config) -> nn.SandwichBlock:
        attention = nn.GatedAttention(c, self.rope_freqs if c.own_window else None, normed=True)
        return nn.SandwichBlock(c, attention, nn.feed_forward(c))

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return super().embed(batch) * math.sqrt(self.config.width)
