"""EXAONE 3 and Deep: Llama under other names."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"rope_theta": 5e5}
    hf_requires: ClassVar = {**nn.DecoderConfig.hf_requires, "activation_function": ("silu",)}

    epsilon: float = nn.key(
        "attention.layer_norm_rms_epsilon", hf=("layer_norm_epsilon", "rms_norm_eps"), ge=0, le=1
    )


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("ExaoneForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "wte",
        **nn.by_layer(
            "h.{}.",
            attn_norm="ln_1",
            **{f"attn_{part}": f"attn.attention.{part}_proj" for part in "qkv"},
            attn_output="attn.attention.out_proj",
            ffn_norm="ln_2",
            ffn_gate="mlp.c_fc_0",
            ffn_up="mlp.c_fc_1",
            ffn_down="mlp.c_proj",
        ),
        "output_norm": "ln_f",
        "output": "lm_head",
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
