"""ERNIE 4.5 with experts, which a softmax and a bias choose."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from llamaloom import nn
from llamaloom.errors import UnsupportedError


class Config(nn.MixtureConfig):
    hf_defaults: ClassVar = {
        "rope_theta": 5e5,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": -1,
        "moe_layer_interval": 1,
    }

    experts: int = nn.key("expert_count", hf="moe_num_experts", gt=0, le=4096)
    experts_used: int = nn.key("expert_used_count", hf="moe_k", gt=0)
    dense_layers: int = nn.key(
        "leading_dense_block_count", hf="moe_layer_start_index", default=0, ge=0
    )
    interval: Literal[1] = nn.key("interleave_moe_layer_step", hf="moe_layer_interval", default=1)
    gating: Literal[1] = nn.key("expert_gating_func", default=1)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        if 0 <= (last := hf_config["moe_layer_end_index"]) < given["layers"] - 1:
            raise UnsupportedError(f"moe_layer_end_index {last} is not supported.")
        return given | {"shared_width": hf_config["moe_num_shared_experts"] * given["expert_width"]}


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = True
    hf_classes = ("Ernie4_5_MoeForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "blk.{}.exp_probs_b.bias": "model.layers.{}.mlp.moe_statics.e_score_correction_bias",
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.feed_forward(c))

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith("model.mtp_") else super().usual_hf_name(stored)
