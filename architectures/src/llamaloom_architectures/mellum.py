"""Mellum 2: Qwen3 with experts, and an unscaled RoPE in its sliding window layers."""

from typing import ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig, nn.WindowRopeConfig):
    large_activations = True
    hf_mtp_layer: ClassVar = {"layer_types": "sliding_attention"}

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("MellumForCausalLM",)

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = c.window_rope()

    def block(self, c: Config) -> nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        return nn.Block(c, nn.SelfAttention(c, rope, normed=True), nn.feed_forward(c))
