"""MiniMax M2 and its successors: experts with a sigmoid router, and OLMo 2's QK-norm."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import olmo2


class Config(nn.MixtureConfig):
    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "scoring_func": ("sigmoid",)}
    hf_defaults: ClassVar = {"rope_theta": 5e6}

    expert_width: int = nn.key("expert_feed_forward_length", hf="intermediate_size", gt=0)
    rope_size: int = nn.key("rope.dimension_count", hf="rotary_dim", default=0, ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {"gating": 2}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("MiniMaxM2ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.block_sparse_moe.",
            ffn_gate_inp="gate",
            exp_probs_b__bias="e_score_correction_bias",
            ffn_gate_exps__weight="experts.{expert}.w1.weight",
            ffn_down_exps__weight="experts.{expert}.w2.weight",
            ffn_up_exps__weight="experts.{expert}.w3.weight",
        ),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, olmo2.Attention(c, self.rope_freqs), nn.Mixture(c))
