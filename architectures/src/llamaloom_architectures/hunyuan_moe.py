"""Hunyuan A13B: Hunyuan with experts, and one more that all tokens share."""

from typing import ClassVar

from llamaloom import nn

from . import hunyuan_dense


class Config(nn.MixtureConfig, hunyuan_dense.Config):
    experts_used: int = nn.key("expert_used_count", hf="moe_topk", gt=0)
    expert_width: int = nn.key("expert_feed_forward_length", hf="intermediate_size", gt=0)
    shared_width: int = nn.key(
        "expert_shared_feed_forward_length", hf="intermediate_size", default=0, ge=0
    )


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("HunYuanMoEV1ForCausalLM",)
    hf_names: ClassVar = {
        **hunyuan_dense.Model.hf_names,
        **nn.by_layer(
            "model.layers.{}.mlp.",
            ffn_gate_inp="gate.wg",
            **{f"ffn_{part}_shexp": f"shared_mlp.{part}_proj" for part in ("gate", "up", "down")},
        ),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, hunyuan_dense.Attention(c, self.rope_freqs), nn.Mixture(c))
