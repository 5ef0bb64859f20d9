"""Nemotron-4 and Minitron: a squared ReLU, and LayerNorm whose weights count from 1."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.5}
    hf_requires: ClassVar = {"hidden_act": ("relu2",)}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("NemotronForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, nn.relu_squared))

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name.endswith("norm.weight") else values
