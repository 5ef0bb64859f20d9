"""Ling and Ring 2.0: Qwen3's attention with RoPE on half of a head, and DeepSeek V3's experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import bailingmoe


class Config(bailingmoe.Config):
    counted_in_group = 2
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    hf_requires: ClassVar = {
        **bailingmoe.Config.hf_requires,
        "norm_head": (False,),
        "score_function": ("sigmoid",),
    }

    shared_width: int = nn.key(
        "expert_shared_feed_forward_length",
        hf="moe_shared_expert_intermediate_size",
        default=0,
        ge=0,
    )
    """That of each shared expert."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {"gating": 2}


class Model(nn.Decoder):
    config_type = Config
    hf_has_drafts = True
    hf_classes = ("BailingMoeV2ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "token_embd": "model.word_embeddings",
        **nn.by_layer(
            "model.layers.{}.",
            attn_qkv="attention.query_key_value",
            attn_q_norm="attention.query_layernorm",
            attn_k_norm="attention.key_layernorm",
            attn_output="attention.dense",
            exp_probs_b__bias="mlp.gate.expert_bias",
        ),
    }

    def block(self, c: Config) -> nn.Block:
        c.shared_width *= c.shared_experts
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.feed_forward(c))
