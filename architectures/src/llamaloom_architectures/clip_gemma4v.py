"""Gemma 4: a ViT made of Gemma's blocks, with each token a mean of patches."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

from . import _gemma4_images, _vit

_ROPE_BASE = 100.0


class Config(_gemma4_images.Config):
    hf_requires: ClassVar = {"hidden_activation": ("gelu_pytorch_tanh",)}

    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size", gt=0, le=1 << 24)
    heads: int = nn.key("attention.head_count", hf="num_attention_heads", gt=0)

    @model_validator(mode="after")
    def _check_heads(self) -> "Config":
        if self.width % (4 * self.heads):
            raise ValueError(f"{self.heads} heads of a width of {self.width} cannot rotate")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        _vit.require_settings(hf_config.get("rope_parameters") or {}, {"rope_theta": _ROPE_BASE})
        return super().hf_settings(hf_config)


class ClippedLinear(nn.Linear):
    """Its inputs and outputs are clamped, if the file has bounds."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        bounds: list[nn.Scalar | None] = [nn.Scalar(optional=True) for _ in range(4)]
        self.input_min, self.input_max, self.output_min, self.output_max = bounds

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        x = super().__call__(_clamp(x, self.input_min, self.input_max))
        return _clamp(x, self.output_min, self.output_max)


def _clamp(x: nn.Tensor, low: nn.Scalar | None, high: nn.Scalar | None) -> nn.Tensor:
    bounds = low.value if low else -math.inf, high.value if high else math.inf
    return nn.clamp(x, *bounds) if low or high else x


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self._size, self._epsilon = c.width // c.heads, c.epsilon
        self.ln1, self.attn_post_norm, self.ln2, self.ffn_post_norm = (
            nn.RMSNorm(c.width, c.epsilon) for _ in range(4)
        )
        self.attn_q, self.attn_k, self.attn_v, self.attn_out = (
            ClippedLinear(c.width, c.width) for _ in range(4)
        )
        self.attn_q_norm, self.attn_k_norm = (nn.RMSNorm(self._size, c.epsilon) for _ in range(2))
        self.ffn_gate, self.ffn_up = (ClippedLinear(c.width, c.hidden_width) for _ in range(2))
        self.ffn_down = ClippedLinear(c.hidden_width, c.width)

    def __call__(self, x: nn.Tensor, rotate: _vit.Rotation) -> nn.Tensor:
        h, size = self.ln1(x), self._size
        q, k, v = (one(h).split_heads(size) for one in (self.attn_q, self.attn_k, self.attn_v))
        q = rotate(self.attn_q_norm(q)) * math.sqrt(size)  # Its scores have no scale.
        h = nn.attend_to_all(q, rotate(self.attn_k_norm(k)), nn.rms_norm(v, self._epsilon))
        x = x + self.attn_post_norm(self.attn_out(h))
        h = self.ln2(x)
        h = nn.gated(self.ffn_gate(h), self.ffn_up(h), "gelu_tanh")
        return x + self.ffn_post_norm(self.ffn_down(h))


class Tower(nn.Module):
    def __init__(self, c: Config) -> None:
        self.patch_embd = nn.PatchEmbedding(c.patch_size, c.width)
        self.position_embd = _gemma4_images.Positions(c)
        self.blk = [Block(c) for _ in range(c.layers)]
        self.std_bias, self.std_scale = (nn.Weight(c.width, optional=True) for _ in range(2))


class Model(_gemma4_images.Encoder):
    config_type = Config
    projector_type = "gemma4v"
    hf_classes = ("Gemma4ForConditionalGeneration",)
    hf_names: ClassVar = {
        "v.patch_embd.weight": nn.Source("patch_embedder.input_proj.weight", _vit.by_colour),
        "v.position_embd.weight": "patch_embedder.position_embedding_table",
        **nn.by_layer(
            "encoder.layers.{}.",
            ours="v.blk.{}.",
            ln1="input_layernorm",
            attn_q="self_attn.q_proj",
            attn_k="self_attn.k_proj",
            attn_v="self_attn.v_proj",
            attn_q_norm="self_attn.q_norm",
            attn_k_norm="self_attn.k_norm",
            attn_out="self_attn.o_proj",
            attn_post_norm="post_attention_layernorm",
            ln2="pre_feedforward_layernorm",
            ffn_gate="mlp.gate_proj",
            ffn_up="mlp.up_proj",
            ffn_down="mlp.down_proj",
            ffn_post_norm="post_feedforward_layernorm",
        ),
        "v.std_bias": "std_bias",
        "v.std_scale": "std_scale",
        "mm.input_projection": "embedding_projection",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v = Tower(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        c, v = self.config, self.v
        # The first half of a head turns by a patch's column, and the second by its row.
        pairs = c.width // c.heads // 4
        places = np.indices(pixels.shape[:2]).reshape(2, -1)[::-1].T
        rotate = _vit.rotation(np.multiply.outer(places, _ROPE_BASE ** -(np.arange(pairs) / pairs)))
        x = v.patch_embd(2 * pixels - 1) + v.position_embd(pixels)
        for block in v.blk:
            x = block(x, rotate)
        x = nn.mean(self.squares(x, pixels), 1) * math.sqrt(c.width)
        x = x - v.std_bias if v.std_bias else x
        return self.project(x * v.std_scale if v.std_scale else x)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        if name.endswith(("_min", "_max")):  # A file holds no infinite bound.
            return np.nan_to_num(values, nan=np.nan)
        return values
