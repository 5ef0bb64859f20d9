"""Cohere's North: Command A with experts, whose sum is averaged with any shared expert's."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from llamaloom import nn

from . import command_r


class Config(nn.MixtureConfig):
    hf_windows = full_first = True
    hf_defaults: ClassVar = {"logit_scale": 0.0625, "norm_topk_prob": True}
    hf_requires: ClassVar = {
        **nn.MixtureConfig.hf_requires,
        "expert_selection_fn": ("softmax", "sigmoid"),
        "prefix_dense_sliding_window_pattern": (1,),
        "shared_expert_combination_strategy": ("average",),
    }

    epsilon: float = nn.key(
        "attention.layer_norm_rms_epsilon", hf="rms_norm_eps", default=0, ge=0, le=1
    )
    """0 means LayerNorm."""
    layer_epsilon: float = nn.key(
        "attention.layer_norm_epsilon", hf="layer_norm_eps", default=1e-5, ge=0, le=1
    )
    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    logit_scale: float = nn.key("logit_scale", hf="logit_scale")
    gating: Literal[0, 1, 2] = nn.key("expert_gating_func", default=2)

    @model_validator(mode="before")
    @classmethod
    def _pad_windows(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's pattern leaves out the layers for multi-token prediction."""
        name = "attention.sliding_window_pattern"
        if isinstance(pattern := keys.get(name), list) and keys.get("nextn_predict_layers") == 1:
            return keys | {name: [*pattern, False][: keys.get("block_count")]}
        return keys

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = {"dense_layers": 0} | super().hf_settings(hf_config)
        sigmoid = hf_config.get("expert_selection_fn") == "sigmoid"
        return given | {
            "windowed": [kind == "sliding_attention" for kind in hf_config["layer_types"]],
            "hidden_width": hf_config.get("prefix_dense_intermediate_size")
            or given["hidden_width"],
            "expert_width": given["hidden_width"],
            "shared_experts": hf_config.get("num_shared_experts", 0),
            "gating": 2 if sigmoid else 1,
            "normalize": given["normalize"] or not sigmoid,
        }

    def norm(self, width: int = 0) -> nn.RMSNorm | nn.LayerNorm:
        if self.epsilon:
            return super().norm(width)
        return nn.LayerNorm(width or self.width, self.layer_epsilon)


class Mixture(nn.Mixture):
    def __call__(self, x: nn.Tensor, scores: nn.Tensor | None = None) -> nn.Tensor:
        return super().__call__(x, scores) * (0.5 if self.shared else 1)


class MTP(nn.MTP):
    """It has RoPE even with no window."""

    def __init__(self, model: "Model", c: Config) -> None:
        attention, self._scale = nn.SelfAttention(c, model.rope_freqs), c.logit_scale or 1
        super().__init__(model, c, nn.ParallelBlock(c, attention, Mixture(c)))

    def draft(self, batch: nn.Inputs, hidden: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        logits, hidden = super().draft(batch, hidden)
        return logits * self._scale, hidden


class Model(command_r.Model):
    config_type = Config
    runs_mtp = True
    hf_classes = ("Cohere2MoeForCausalLM",)

    def block(self, c: Any) -> nn.ParallelBlock:
        attention = nn.SelfAttention(c, self.rope_freqs if c.own_window or c.is_dense else None)
        return nn.ParallelBlock(c, attention, nn.GatedMLP(c) if c.is_dense else Mixture(c))

    def mtp(self, c: Any) -> MTP:
        return MTP(self, c)
