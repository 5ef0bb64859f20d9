"""Qwen3 with experts."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    hf_defaults: ClassVar = {"norm_topk_prob": False}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Qwen3MoeForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.Mixture(c))
