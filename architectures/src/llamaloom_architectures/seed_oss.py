"""Seed-OSS."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_defaults: ClassVar = {"head_dim": 128}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("SeedOssForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        attention = nn.SelfAttention(c, self.rope_freqs)
        return nn.Block(c, attention, nn.GatedMLP(c), second="post_attention_norm")
