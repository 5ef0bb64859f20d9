"""K-EXAONE: EXAONE 4's attention in pre-norm blocks, with experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import exaone4


class Config(exaone4.Config, nn.MixtureConfig):
    hf_defaults: ClassVar = {
        **exaone4.Config.hf_defaults,
        "first_k_dense_replace": 1,
        "num_shared_experts": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        shared = hf_config["num_shared_experts"] * given["expert_width"]
        return given | {"shared_width": shared, "gating": 2}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("ExaoneMoeForCausalLM", "ExaoneMoEForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.mlp.",
            exp_probs_b__bias=("e_score_correction_bias", "gate.e_score_correction_bias"),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, exaone4.attention(c, self.rope_freqs), nn.feed_forward(c))
