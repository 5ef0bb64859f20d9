"""The dense ERNIE 4.5: Llama whose checkpoints already pair neighbours for RoPE."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    harmless_keys = ("interleave_moe_layer_step",)  # It has no experts.
    hf_defaults: ClassVar = {"rope_theta": 5e5, "head_dim": 128}


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = True
    hf_classes = ("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
