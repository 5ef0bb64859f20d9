"""Granite 3 and 4: Llama with four multipliers."""

from collections.abc import Callable
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    harmless_keys = ("deepstack_mapping",)  # It is for an image encoder that has no plugin.

    embedding_scale: float = nn.key("embedding_scale", hf="embedding_multiplier", default=0.0)
    residual_scale: float = nn.key("residual_scale", hf="residual_multiplier", default=0.0)
    scale: float = nn.key("attention.scale", hf="attention_multiplier", default=0.0, ge=0)
    logit_divisor: float = nn.key("logit_scale", hf="logits_scaling", default=0.0)
    rotates: bool = nn.key("rope.scaling.finetuned", default=True)


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    interleaved = True
    hf_classes: ClassVar[tuple[str, ...]] = ("GraniteForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, self.mixer(c), nn.feed_forward(c), scale=c.residual_scale or 1)

    def mixer(self, c: Any) -> Callable[[nn.Tensor, nn.Tensor], nn.Tensor]:
        return nn.SelfAttention(c, self.rope_freqs if c.rotates else None, scale=c.scale)

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return super().embed(batch) * float(self.config.embedding_scale or 1)

    def logits(self, x: nn.Tensor) -> nn.Tensor:
        return super().logits(x) * (1 / float(self.config.logit_divisor or 1))
