"""GLM-4 0414 and the text side of GLM-4.1V: norms on both sides, and half of each head rotated."""

from typing import ClassVar

from pydantic import model_validator

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}

    rope_sections: list[int] = nn.key("rope.dimension_sections", default=[], max_length=4)

    @model_validator(mode="after")
    def _check_sections(self) -> "Config":
        if any(self.rope_sections[3:]):
            raise ValueError("a fourth section in rope.dimension_sections is not supported")
        return self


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

    def begin(self, c: Config) -> None:
        # M-RoPE pairs a head's halves, so llama.cpp's converter has reordered Q and K for it.
        # A text has one position on all its axes, which makes it plain RoPE.
        sectioned = len(c.rope_sections) > 1 and min(c.rope_sections[:2]) > 0
        self.rope_freqs = nn.Rope(c, interleaved=not sectioned)

    def block(self, c: Config) -> nn.SandwichBlock:
        attention, mlp = nn.SelfAttention(c, self.rope_freqs), nn.FusedMLP(c)
        attention.attn_output.accumulator = mlp.ffn_down.accumulator = "bf16"  # F16 overflows.
        return nn.SandwichBlock(c, attention, mlp)
