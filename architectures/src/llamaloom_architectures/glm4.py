"""GLM-4 0414 and the text of GLM-4V and GLM-OCR: norms on both sides of each branch."""

import re
from typing import ClassVar

import numpy as np

from llamaloom import nn

from . import _mrope


class Config(_mrope.Config):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    hf_sections = 8, 12, 12


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = runs_mtp = True
    hf_classes = (
        "Glm4ForCausalLM",
        "Glm4vForConditionalGeneration",
        "GlmOcrForConditionalGeneration",
    )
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
        self.rope_freqs = c.rope(interleaved=True)

    def block(self, c: Config) -> nn.SandwichBlock:
        attention, mlp = nn.SelfAttention(c, self.rope_freqs), nn.FusedMLP(c)
        attention.attn_output.accumulator = mlp.ffn_down.accumulator = "bf16"  # F16 overflows.
        return nn.SandwichBlock(c, attention, mlp)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        """M-RoPE pairs the halves of what it rotates, where a checkpoint pairs neighbours."""
        if self.rope_freqs.interleaved or not re.search(r"\.attn_[qk]\.", name):
            return values
        turned, size = self.config.rope_size, self.config.head_size
        order = np.r_[0:turned:2, 1:turned:2, turned:size]
        return values.reshape(-1, size, *values.shape[1:])[:, order].reshape(values.shape)
