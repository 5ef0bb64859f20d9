"""Arcee's AFM: Llama, with a squared ReLU in place of the gate."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_requires: ClassVar = {"hidden_act": ("relu2",)}


def squared_relu(x: nn.Tensor) -> nn.Tensor:
    positive = nn.relu(x)
    return positive * positive


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("ArceeForCausalLM",)
    interleaved = True

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, squared_relu))
