"""GLM-4 0414: norms on both sides, and half of each head rotated."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = hf_has_drafts = True
    hf_classes = ("Glm4ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            post_attention_norm="post_self_attn_layernorm",
            post_ffw_norm="post_mlp_layernorm",
            ffn_up="mlp.gate_up_proj",
        ),
    }

    def block(self, c: Config) -> nn.SandwichBlock:
        return nn.SandwichBlock(c, nn.SelfAttention(c, self.rope_freqs), nn.FusedMLP(c))
