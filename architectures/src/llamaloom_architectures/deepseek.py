"""DeepSeekMoE: Llama with many small experts, and some that all tokens share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **nn.MixtureConfig.hf_requires,
        "scoring_func": ("softmax",),
    }

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    interleaved = True
    hf_classes = ("DeepseekForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.feed_forward(c))
