"""Command R7B and Command A. Only the layers with a window have RoPE."""

from llamaloom import nn

from . import command_r


class Config(command_r.Config):
    hf_windows = True

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)


class Model(command_r.Model):
    config_type = Config
    hf_classes = ("Cohere2ForCausalLM",)

    def block(self, c: command_r.Config) -> nn.ParallelBlock:
        rope = self.rope_freqs if c.own_window else None
        return nn.ParallelBlock(c, nn.SelfAttention(c, rope), nn.GatedMLP(c))
