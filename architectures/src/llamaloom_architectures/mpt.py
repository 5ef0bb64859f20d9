"""MPT: ALiBi, and in some models clipped queries, keys and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import olmo


def flattened(hf_config: Mapping[str, Any]) -> dict[str, Any]:
    """A config.json from MosaicML's trainer, with transformers' usual names."""
    flat = {**hf_config, **hf_config["attn_config"]}
    return flat | {
        "num_hidden_layers": flat["n_layers"],
        "num_attention_heads": flat["n_heads"],
        "num_key_value_heads": flat.get("kv_n_heads"),
        "max_position_embeddings": flat["max_seq_len"],
    }


class Config(olmo.ClippedConfig):
    hf_requires: ClassVar = {
        "alibi": (True,),
        "prefix_lm": (False,),
        "softmax_scale": (),
        "logit_scale": (),
        "norm_type": ("layernorm", "low_precision_layernorm"),
    }

    alibi: float = nn.key("attention.max_alibi_bias", hf="alibi_bias_max", gt=0, le=64)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings({"alibi_bias_max": 8} | flattened(hf_config))
        return given | {"hidden_width": int(hf_config.get("expansion_ratio", 4) * given["width"])}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("MPTForCausalLM", "MptForCausalLM")
    hf_names: ClassVar = {
        "token_embd": "wte",
        **nn.by_layer(
            "blocks.{}.",
            attn_norm="norm_1",
            attn_qkv="attn.Wqkv",
            attn_output="attn.out_proj",
            ffn_norm="norm_2",
            ffn_up="ffn.up_proj",
            ffn_down="ffn.down_proj",
        ),
        "output_norm": "norm_f",
        "output": "lm_head",
    }

    def begin(self, c: Config) -> None:
        """It has no RoPE."""

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, olmo.ClippedAttention(c, None, alibi=c.alibi), nn.MLP(c, nn.gelu))
