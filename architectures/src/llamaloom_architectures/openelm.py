"""OpenELM, whose layers have more heads and wider MLPs the deeper they are."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_requires: ClassVar = {
        "activation_fn_name": ("swish",),
        "ffn_with_glu": (True,),
        "normalization_layer_name": ("rms_norm",),
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        width, step = hf_config["model_dim"], hf_config["ffn_dim_divisor"]

        def rounded(size: float) -> int:
            """The nearest multiple of the step that loses at most a tenth."""
            return int(step * max(math.floor(size / step + 0.5), math.ceil(0.9 * size / step)))

        return super().hf_settings(hf_config) | {
            "width": width,
            "layers": hf_config["num_transformer_layers"],
            "context_length": hf_config["max_context_length"],
            "heads": hf_config["num_query_heads"],
            "kv_heads": hf_config["num_kv_heads"],
            "hidden_width": [rounded(times * width) for times in hf_config["ffn_multipliers"]],
            "rope_base": hf_config["rope_freq_constant"],
            "epsilon": 1e-6,
        }


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("OpenELMForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "token_embeddings",
        **nn.by_layer(
            "layers.{}.",
            attn_norm="attn_norm",
            attn_qkv="attn.qkv_proj",
            attn_q_norm="attn.q_norm",
            attn_k_norm="attn.k_norm",
            attn_output="attn.out_proj",
            ffn_norm="ffn_norm",
            ffn_gate=nn.half("ffn.proj_1", 0),
            ffn_up=nn.half("ffn.proj_1", 1),
            ffn_down="ffn.proj_2",
        ),
        "output_norm": "norm",
        "output": "lm_head",
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.GatedMLP(c))
