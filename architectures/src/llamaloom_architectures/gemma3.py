"""Gemma 3's text side: five layers in six have a window, and a RoPE of their own."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import gemma2


class Config(gemma2.Config):
    # The checkpoints that see images state few of their settings.
    hf_defaults: ClassVar = {
        "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "rms_norm_eps": 1e-6, "max_position_embeddings": 131072, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "rope_local_base_freq": 1e4,
    }  # fmt: skip
    large: ClassVar[int] = 62

    window: int = nn.key("attention.sliding_window", default=0, ge=0, lt=1 << 31)
    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=6)
    score_cap: float = nn.key("attn_logit_softcapping", default=0.0, ge=0)
    logit_cap: float = nn.key(
        "final_logit_softcapping", hf="final_logit_softcapping", default=0.0, ge=0
    )
    window_base: float = nn.key("rope.freq_base_swa", default=10000.0, gt=1, le=1e30)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        local = (hf_config.get("rope_parameters") or {}).get("sliding_attention", {})
        base = local.get("rope_theta", hf_config["rope_local_base_freq"])
        return super().hf_settings(hf_config) | {"window_base": base}


class Model(gemma2.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")

    def begin(self, c: Any) -> None:
        super().begin(c)
        self.window_rope = nn.PlainRope(c, base=c.window_base)

    def block(self, c: Any, **options: Any) -> Callable[..., nn.Tensor]:
        rope = self.window_rope if c.own_window else self.rope_freqs
        attention = nn.SelfAttention(c, rope, normed=True, **c.scoring, **options)
        return nn.SandwichBlock(c, attention, nn.GatedMLP(c, "gelu_tanh"))
