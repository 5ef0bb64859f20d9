"""The language model of Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE."""

from typing import ClassVar

from llamaloom import nn

from . import _mrope


class Config(_mrope.Config):
    hf_defaults: ClassVar = {"rope_theta": 1e6}


class Model(nn.Decoder):
    config_type: ClassVar[type[_mrope.Config]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = (
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
    )

    def begin(self, c: Config) -> None:
        self.rope_freqs = c.rope()

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))
