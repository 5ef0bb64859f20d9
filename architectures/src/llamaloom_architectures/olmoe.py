"""OLMoE: experts, and OLMo 2's norm over all of a token's queries and keys."""

from typing import ClassVar

from llamaloom import nn

from . import olmo2


class Config(nn.MixtureConfig):
    hf_defaults: ClassVar = {"rms_norm_eps": 1e-5}
    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "clip_qkv": ()}

    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("OlmoeForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, olmo2.Attention(c, self.rope_freqs), nn.Mixture(c))
