"""dots.llm1: Qwen3's attention, and DeepSeek V3's experts."""

from collections.abc import Mapping
from typing import Any

from llamaloom import nn


class Config(nn.MixtureConfig):
    hf_windows = True

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {"gating": 2}


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Dots1ForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.feed_forward(c))
