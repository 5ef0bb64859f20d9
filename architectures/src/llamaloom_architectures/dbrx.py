"""DBRX: LayerNorm, clipped queries, keys and values, and experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import mpt, olmo


class Config(olmo.ClippedConfig, nn.MixtureConfig):
    hf_requires: ClassVar = {
        "ffn_act_fn": ({"name": "silu"},),
        "moe_normalize_expert_weights": (1,),
    }

    hidden_width: int = nn.key("feed_forward_length", hf="ffn_hidden_size", gt=0, le=1 << 24)
    experts: int = nn.key("expert_count", hf="moe_num_experts", gt=0, le=4096)
    experts_used: int = nn.key("expert_used_count", hf="moe_top_k", gt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        flat = hf_config["ffn_config"] | mpt.flattened(hf_config)
        given = super().hf_settings(flat | {"hidden_size": flat["d_model"]})
        normalize = flat.get("moe_normalize_expert_weights", 1) is not None
        return {"clip": 0.0, "kv_heads": 1, "normalize": normalize} | given


def by_expert(name: str, *, transposed: bool = False) -> nn.Source:
    """MegaBlocks keeps all experts in one matrix, with a row for each hidden unit."""

    def stacked(values: nn.Values, c: Any) -> nn.Values:
        each = values.reshape(c.experts, -1, c.width)
        return each.swapaxes(1, 2) if transposed else each

    return nn.Source(name, stacked)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("DbrxForCausalLM",)
    hf_names: ClassVar = {
        **mpt.Model.hf_names,
        **nn.by_layer(
            "blocks.{}.",
            attn_norm="norm_attn_norm.norm_1",
            attn_qkv="norm_attn_norm.attn.Wqkv",
            attn_output="norm_attn_norm.attn.out_proj",
            attn_output_norm="norm_attn_norm.norm_2",
            ffn_gate_inp="ffn.router.layer",
            ffn_gate_exps__weight=by_expert("ffn.experts.mlp.w1"),
            ffn_up_exps__weight=by_expert("ffn.experts.mlp.v1"),
            ffn_down_exps__weight=by_expert("ffn.experts.mlp.w2", transposed=True),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        attention = olmo.ClippedAttention(c, self.rope_freqs)
        return nn.Block(c, attention, nn.Mixture(c), second="attn_output_norm")
