"""poolside's Laguna: a softplus gate on attention, and more heads in the sliding window layers."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig, nn.WindowRopeConfig):
    full_first = large_activations = True
    hf_requires: ClassVar = {
        **nn.MixtureConfig.hf_requires,
        "moe_apply_router_weight_on_input": (False,),
        "moe_router_logit_softcapping": (0,),
    }

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    routed_scale: float = nn.key("expert_weights_scale", hf="moe_routed_scaling_factor", default=1)
    yarn_magnitude: float = nn.key("rope.scaling.yarn_attn_factor", default=0.0, ge=0, le=1e30)
    """In llama.cpp's files: transformers' `attention_factor`, which replaces YaRN's usual one."""
    gate_by_head: bool = nn.key("gate_by_head", default=True, exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = {"dense_layers": 1} | super().hf_settings(hf_config)
        return given | {
            "heads": hf_config.get("num_attention_heads_per_layer") or given["heads"],
            "gate_by_head": hf_config.get("gating", True) in (True, "per-head"),
            "gating": 2,
            "normalize": True,
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        gate, output = (shapes.get(f"blk.0.attn_{name}.weight", ()) for name in ("gate", "output"))
        return super().shape_settings(shapes) | {"gate_by_head": gate != output[::-1]}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("LagunaForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_gate="self_attn.g_proj",
            exp_probs_b__bias="mlp.experts.e_score_correction_bias",
        ),
    }

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = c.window_rope()
        if c.yarn_magnitude and (rope := self.rope_freqs).yarn_mix:
            rope.magnitude *= c.yarn_magnitude / (1 + 0.1 * math.log(rope.stretch))

    def block(self, c: Config) -> nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        attention = nn.GatedAttention(
            c, rope, normed=True, by_head=c.gate_by_head, activation=nn.softplus
        )
        return nn.Block(c, attention, nn.feed_forward(c))
