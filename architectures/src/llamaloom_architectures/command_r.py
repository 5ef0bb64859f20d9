"""Command R and R+."""

from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.LayerNormConfig):
    hf_defaults: ClassVar = {"logit_scale": 0.0625}

    logit_scale: float = nn.key("logit_scale", hf="logit_scale", default=0.0)


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    interleaved = hf_interleaved = True
    hf_classes = ("CohereForCausalLM",)

    def block(self, c: Config) -> nn.ParallelBlock:
        attention = nn.SelfAttention(c, self.rope_freqs)
        attention.attn_q_norm = nn.optional(nn.LayerNorm(c.head_size, c.epsilon, heads=c.heads))
        attention.attn_k_norm = nn.optional(nn.LayerNorm(c.head_size, c.epsilon, heads=c.kv_heads))
        return nn.ParallelBlock(c, attention, nn.GatedMLP(c))

    def logits(self, x: nn.Tensor) -> nn.Tensor:
        return super().logits(x) * float(self.config.logit_scale or 1)
