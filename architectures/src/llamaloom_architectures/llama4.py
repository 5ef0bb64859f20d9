"""Llama 4's text side: chunked attention with RoPE, and in every fourth layer full without it."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_MAVERICK = 128
"""The model with so many experts has no QK-norm. GGUF has no key for that."""


class Config(nn.MixtureConfig):
    """llama.cpp's converter writes no key for the chunks or the temperature."""

    hf_defaults: ClassVar = {"rope_theta": 5e5, "attention_chunk_size": 8192}

    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size_mlp", gt=0, le=1 << 24)
    expert_width: int = nn.key("expert_feed_forward_length", hf="intermediate_size", ge=0)
    period: int = nn.key("interleave_moe_layer_step", hf="interleave_moe_layer_step", ge=0)
    window: int = nn.key("attention.sliding_window", default=8192, ge=0, lt=1 << 31)
    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    rotates: list[bool] = nn.key("attention.rope_pattern", hf="no_rope_layers", default=[])
    growth: float = nn.key("attention.temperature_scale", hf="attn_scale", default=0.1, ge=0)
    growth_length: int = nn.key(
        "attention.temperature_length", hf="floor_scale", default=8192, gt=0, lt=1 << 31
    )
    normalize: bool = nn.key("expert_weights_norm", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        layers, experts, period = range(given["layers"]), given.get("experts"), given["period"]
        if hf_config.get("use_qk_norm", True) != (experts != _MAVERICK):
            raise UnsupportedError(f"use_qk_norm must be false just with {_MAVERICK} experts.")
        if experts and hf_config.get("moe_layers") not in (None, [*layers[period - 1 :: period]]):
            raise UnsupportedError("moe_layers must follow interleave_moe_layer_step.")
        every = hf_config.get("no_rope_layer_interval", 4)
        rotates = given.get("rotates") or [(layer + 1) % every > 0 for layer in layers]
        chunked = [kind == "chunked_attention" for kind in hf_config.get("layer_types") or ()]
        given |= {"rotates": rotates, "windowed": chunked or rotates}
        given["window"] = hf_config["attention_chunk_size"] or 0
        return given if hf_config.get("attn_temperature_tuning", True) else given | {"growth": 0.0}

    @property
    def is_dense(self) -> bool:
        return super().is_dense or not self.period or (self.layer + 1) % self.period > 0


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        self._rotates = c.rotates[c.layer] if c.rotates else bool(c.own_window or not c.window)
        super().__init__(c, rope, chunked=True)
        self._config = c

    def rotate(
        self, q: nn.Tensor, k: nn.Tensor, positions: nn.Tensor
    ) -> tuple[nn.Tensor, nn.Tensor]:
        c = self._config
        if not self._rotates:
            return nn.AttentionTemperature(c.growth, c.growth_length, offset=1)(q, positions), k
        q, k = super().rotate(q, k, positions)
        if c.experts == _MAVERICK:
            return q, k
        return nn.rms_norm(q, c.epsilon), nn.rms_norm(k, c.epsilon)


class Mixture(nn.Mixture):
    """A routing weight scales its expert's input, and not its result."""

    def __call__(self, x: nn.Tensor, scores: nn.Tensor | None = None) -> nn.Tensor:
        c, scores = self._config, scores or self.ffn_gate_inp(x)
        chosen, scale = nn.choose(scores, c.experts_used), c.routed_scale or 1
        shares = nn.pick(nn.sigmoid(scores), chosen, normalize=c.normalize, scale=scale)
        hidden = nn.gated(*self.gate_and_up(x[:, None] * shares[..., None], chosen))
        mixed = nn.sum(self.ffn_down_exps(hidden, chosen), axis=1)
        return mixed + self.shared(x) if self.shared else mixed


def _experts(name: str, fused: str, part: int = 0, parts: int = 1) -> tuple[str, nn.Source]:
    """A matrix for each expert, as in FP8 checkpoints, or a part of their transposed stack."""
    source = nn.Source(fused, lambda values, _: np.split(values, parts, -1)[part].swapaxes(1, 2))
    return f"experts.{{expert}}.{name}.weight", source


class Model(nn.Decoder):
    config_type = Config
    interleaved = hf_interleaved = True
    hf_classes = ("Llama4ForCausalLM", "Llama4ForConditionalGeneration")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.mlp.",
            ffn_gate_inp="router",
            ffn_gate_exps__weight=_experts("gate_proj", "experts.gate_up_proj", 0, 2),
            ffn_up_exps__weight=_experts("up_proj", "experts.gate_up_proj", 1, 2),
            ffn_down_exps__weight=_experts("down_proj", "experts.down_proj"),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        c.shared_width = c.shared_width or c.expert_width
        mlp = nn.GatedMLP(c) if c.is_dense else Mixture(c)
        return nn.Block(c, Attention(c, self.rope_freqs), mlp)

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace(".feed_forward.", ".mlp."))
