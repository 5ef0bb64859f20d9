"""Muse Glimmer's text side: gated attention, with RoPE only in the layers that have a window."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_POST_EPSILON = 1e-8


class Config(nn.DecoderConfig):
    hf_windows = True
    hf_requires: ClassVar = {"hidden_activation": ("silu",), "post_norm_eps": (_POST_EPSILON,)}

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    logit_scale: float = nn.key("logit_scale", hf="output_multiplier")
    logit_cap: float = nn.key(
        "final_logit_softcapping", hf="final_logit_softcapping", default=0.0, ge=0
    )

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, bases = super().hf_settings(hf_config), hf_config.get("layer_rope_theta")
        if bases and [*map(bool, bases)] != given.get("windowed"):
            raise UnsupportedError("layer_rope_theta must be 0 in just the full attention layers.")
        return given


class HeadNorm(nn.RMSNorm):
    """A checkpoint has no weights for it. GGUF's hold the queries' scale."""

    def __init__(self, width: int, epsilon: float, *, scaled: bool) -> None:
        super().__init__(width, epsilon)
        self._scaled = scaled

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, nn.Values]:
        scale = hf_config["qk_scale_factor"] if self._scaled else 1
        return {"weight": np.full(self.weight.shape, scale, np.float32)}


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("MuseGlimmerForConditionalGeneration",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_gate="self_attn.gate_proj",
            ffn_norm="pre_feedforward_layernorm",
        ),
    }

    def block(self, c: Config) -> nn.SandwichBlock:
        attention = nn.GatedAttention(c, self.rope_freqs if c.own_window else None)
        attention.attn_q_norm = HeadNorm(c.head_size, c.epsilon, scaled=True)
        attention.attn_k_norm = HeadNorm(c.head_size, c.epsilon, scaled=False)
        block = nn.SandwichBlock(c, attention, nn.GatedMLP(c))
        block.post_attention_norm.epsilon = block.post_ffw_norm.epsilon = _POST_EPSILON
        return block

    def embed(self, batch: nn.Inputs) -> nn.Tensor:
        return nn.rms_norm(super().embed(batch), self.config.epsilon)

    def logits(self, x: nn.Tensor) -> nn.Tensor:
        return nn.soft_cap(super().logits(x) * self.config.logit_scale, self.config.logit_cap)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        from_zero = name.startswith("blk.") and name.endswith("norm.weight")
        return values + 1 if from_zero else super().from_hf(name, values)
