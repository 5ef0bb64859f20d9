"""LFM2 with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import lfm2


class Config(lfm2.Config, nn.MixtureConfig):
    hf_defaults: ClassVar = {"rope_theta": 1e6, "block_auto_adjust_ff_dim": False}

    dense_layers: int = nn.key("leading_dense_block_count", hf="num_dense_layers", default=0, ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {"gating": 2}


class Model(lfm2.Model):
    config_type = Config
    hf_classes = ("Lfm2MoeForCausalLM",)
    hf_names: ClassVar = {
        **lfm2.Model.hf_names,
        **nn.by_layer(
            "model.layers.{}.feed_forward.",
            ffn_gate_inp="gate",
            exp_probs_b__bias="expert_bias",
            ffn_gate_exps__weight="experts.{expert}.w1.weight",
            ffn_down_exps__weight="experts.{expert}.w2.weight",
            ffn_up_exps__weight="experts.{expert}.w3.weight",
        ),
    }

    def block(self, c: Any) -> nn.Block:
        block = super().block(c)
        block.mlp = nn.feed_forward(c)
        return block
