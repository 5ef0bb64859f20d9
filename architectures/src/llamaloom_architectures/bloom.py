"""BLOOM, in which scores fall with distance (ALiBi)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_requires: ClassVar = {"apply_residual_connection_post_layernorm": (False,)}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        return given | {
            "hidden_width": 4 * given["width"],
            "context_length": hf_config.get("seq_length", 2048),
        }


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("BloomForCausalLM", "BloomModel")
    hf_names: ClassVar = {
        "token_embd": "word_embeddings",
        "token_embd_norm": "word_embeddings_layernorm",
        **nn.by_layer(
            "h.{}.",
            attn_norm="input_layernorm",
            attn_qkv=nn.grouped_qkv("self_attention.query_key_value"),
            attn_output="self_attention.dense",
            ffn_norm="post_attention_layernorm",
            ffn_up="mlp.dense_h_to_4h",
            ffn_down="mlp.dense_4h_to_h",
        ),
        "output_norm": "ln_f",
        "output": "lm_head",
    }

    def begin(self, c: Config) -> None:
        self.token_embd_norm = c.norm()

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, None, alibi=8.0), nn.MLP(c, nn.gelu_tanh))

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return self.token_embd_norm(self.token_embd(batch.tokens))
