"""Nomic Embed: BERT with RoPE and a gated MLP."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _encoder, bert


class Config(_encoder.Config):
    hf_requires: ClassVar = {
        "hidden_act": ("silu",),
        "activation_function": ("swiglu",),
        "prenorm": (False,),
        "rotary_emb_fraction": (1,),
        "rotary_emb_interleaved": (False,),
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        older = {
            "intermediate_size": "n_inner",
            "rope_theta": "rotary_emb_base",
            "max_position_embeddings": "max_trained_positions",
        }
        renamed = {new: hf_config[old] for new, old in older.items() if old in hf_config}
        return super().hf_settings({**renamed, **hf_config})


class Model(_encoder.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes = ("NomicBertModel",)
    hf_names: ClassVar = {
        **bert.Model.hf_names,
        "token_embd_norm": "emb_ln",
        **nn.by_layer(
            "encoder.layers.{}.",
            attn_qkv="attn.Wqkv",
            attn_output="attn.out_proj",
            attn_output_norm="norm1",
            ffn_up="mlp.fc11",
            ffn_gate="mlp.fc12",
            ffn_down="mlp.fc2",
            layer_output_norm="norm2",
        ),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.rope_freqs = nn.Rope(c)
        self.blk = [
            nn.PostNormBlock(c, nn.SelfAttention(c, self.rope_freqs), self.mlp(layer))
            for layer in c.each_layer()
        ]

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return not hf_config.get("moe_every_n_layers")

    def mlp(self, c: Any) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.GatedMLP(c)

    def __call__(self, batch: nn.Inputs) -> nn.Encoding:
        return nn.Encoding(self.read(self.token_embd(batch.tokens), batch))
