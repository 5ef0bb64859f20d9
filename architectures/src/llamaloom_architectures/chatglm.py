"""ChatGLM 2 and 3, the first GLM-4, and GLM-Edge: half of each head is rotated."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = True
    hf_classes = ("GlmForCausalLM",)
    hf_names: ClassVar = {**nn.DECODER_NAMES, "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj"}

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.FusedMLP(c))
