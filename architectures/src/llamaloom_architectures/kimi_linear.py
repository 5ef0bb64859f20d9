"""Kimi Linear: KDA in most layers, and latent attention with no positions in the others."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _kda, deepseek2


class Config(_kda.Config):
    hf_requires: ClassVar = {**_kda.Config.hf_requires, "mla_use_nope": (True,)}

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if linear := hf_config.get("linear_attn_config"):
            full, layers = linear["full_attn_layers"], range(1, hf_config["num_hidden_layers"] + 1)
            kinds = ["full_attention" if n in full else "linear_attention" for n in layers]
            hf_config = {"layer_types": kinds, **hf_config} | {
                "linear_head_dim": linear["head_dim"],
                "linear_num_heads": linear["num_heads"],
                "linear_conv_kernel_dim": linear["short_conv_kernel_size"],
            }
        return super().hf_settings(hf_config)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("KimiLinearForCausalLM", "KimiLinearModel")
    hf_names: ClassVar = {
        **_kda.NAMES,
        **nn.by_layer(
            "model.layers.{}.mlp.experts.{expert}.",
            ffn_gate_exps__weight="w1.weight",
            ffn_down_exps__weight="w2.weight",
            ffn_up_exps__weight="w3.weight",
        ),
    }

    def begin(self, c: Config) -> None:
        """It needs no positions."""

    def block(self, c: Config) -> nn.Block:
        mixer = deepseek2.Attention(c, None) if c.kv_heads else _kda.Delta(c)
        return nn.Block(c, mixer, nn.feed_forward(c))

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace(".block_sparse_moe.", ".mlp."))
