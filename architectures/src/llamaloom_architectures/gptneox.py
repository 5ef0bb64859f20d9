"""GPT-NeoX and Pythia."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"use_parallel_residual": True}
    hf_requires: ClassVar = {"hidden_act": ("gelu", "gelu_fast")}

    parallel: bool = nn.key("use_parallel_residual", hf="use_parallel_residual")

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        older = {
            "partial_rotary_factor": hf_config.get("rotary_pct", 0.25),
            "rope_theta": hf_config.get("rotary_emb_base", 10000.0),
        }
        return super().hf_settings({**older, **hf_config})


class ParallelBlock(nn.ParallelBlock):
    def __init__(self, c: Config, mixer: nn.SelfAttention, mlp: nn.MLP) -> None:
        super().__init__(c, mixer, mlp)
        self.ffn_norm = c.norm()

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return x + self.mixer(self.attn_norm(x), positions) + self.mlp(self.ffn_norm(x))


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("GPTNeoXForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "gpt_neox.embed_in",
        **nn.by_layer(
            "gpt_neox.layers.{}.",
            attn_norm="input_layernorm",
            attn_qkv=nn.grouped_qkv("attention.query_key_value"),
            attn_output="attention.dense",
            ffn_norm="post_attention_layernorm",
            ffn_up="mlp.dense_h_to_4h",
            ffn_down="mlp.dense_4h_to_h",
        ),
        "output_norm": "gpt_neox.final_layer_norm",
        "output": ("embed_out", "lm_head"),
    }

    def block(self, c: Config) -> nn.Block | ParallelBlock:
        halves = nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, nn.gelu)
        return ParallelBlock(c, *halves) if c.parallel else nn.Block(c, *halves)
