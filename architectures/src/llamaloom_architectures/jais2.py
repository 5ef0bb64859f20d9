"""Jais 2: LayerNorm, biases, and a squared ReLU."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_requires: ClassVar = {"hidden_act": ("relu2",)}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Jais2ForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        attention, mlp = nn.SelfAttention(c, self.rope_freqs), nn.MLP(c, nn.relu_squared)
        attention.attn_output.accumulator = mlp.ffn_down.accumulator = "bf16"  # F16 overflows.
        return nn.Block(c, attention, mlp)
