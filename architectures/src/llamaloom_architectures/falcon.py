"""Falcon 7B, 40B and 180B."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import bloom


class Config(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"max_position_embeddings": 2048, "multi_query": True}
    hf_requires: ClassVar = {"alibi": (False,), "parallel_attn": (True,), "activation": ("gelu",)}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        heads = 1 if hf_config["multi_query"] else given["heads"]
        if hf_config.get("new_decoder_architecture"):
            heads = hf_config.get("num_kv_heads") or given["heads"]
        return given | {
            "kv_heads": heads,
            "hidden_width": hf_config.get("ffn_hidden_size") or 4 * given["width"],
        }


class Block(nn.ParallelBlock):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, nn.SelfAttention(c, rope), nn.MLP(c, nn.gelu))
        self.attn_norm_2 = nn.optional(c.norm())

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        normed = self.attn_norm(x)
        mixed = self.mixer(self.attn_norm_2(x) if self.attn_norm_2 else normed, positions)
        return x + mixed + self.mlp(normed)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("FalconForCausalLM",)
    hf_names: ClassVar = {
        **bloom.Model.hf_names,
        **nn.by_layer("h.{}.", attn_norm=("input_layernorm", "ln_mlp"), attn_norm_2="ln_attn"),
    }

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs)
