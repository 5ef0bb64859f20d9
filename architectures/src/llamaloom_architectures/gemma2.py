"""Gemma 2: norms on both sides, capped scores, and a window in every other layer."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import gemma


class Config(gemma.Config):
    hf_windows = True
    hf_defaults: ClassVar = {
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    large: ClassVar[int] = 46
    """The layers of the 27B model. Files with no `scale` scale its queries by another rule."""

    window: int = nn.key("attention.sliding_window", default=4096, ge=0, lt=1 << 31)
    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=2)
    score_cap: float = nn.key(
        "attn_logit_softcapping", hf="attn_logit_softcapping", default=50.0, ge=0
    )
    logit_cap: float = nn.key(
        "final_logit_softcapping", hf="final_logit_softcapping", default=30.0, ge=0
    )
    scale: float = nn.key("attention.scale", default=0.0, ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        usual = {
            "score_cap": 0.0,
            "logit_cap": 0.0,
            "scale": hf_config["query_pre_attn_scalar"] ** -0.5,
        }
        return usual | super().hf_settings(hf_config)

    @property
    def scoring(self) -> dict[str, Any]:
        size = self.width / self.heads if self.layers == self.large else self.head_size
        return {"scale": self.scale or size**-0.5, "soft_cap": self.score_cap}


class Model(gemma.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    }

    def block(self, c: Any) -> Callable[..., nn.Tensor]:
        attention = nn.SelfAttention(c, self.rope_freqs, **c.scoring)
        return nn.SandwichBlock(c, attention, nn.GatedMLP(c, "gelu_tanh"))

    def logits(self, x: nn.Tensor) -> nn.Tensor:
        return nn.soft_cap(super().logits(x), self.config.logit_cap)
