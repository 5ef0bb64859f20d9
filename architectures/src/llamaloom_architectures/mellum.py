"""Mellum 2: Qwen3 with experts, and an unscaled RoPE in its sliding window layers."""

from llamaloom import nn


class Config(nn.MixtureConfig, nn.WindowRopeConfig):
    large_activations = True

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("MellumForCausalLM",)

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = c.window_rope()

    def block(self, c: Config) -> nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        return nn.Block(c, nn.SelfAttention(c, rope, normed=True), nn.feed_forward(c))
