"""Qwen2-VL: the image in its own shape, with RoPE as its only positions."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn

from . import _native, _vit

# fmt: off
DEFAULTS = {
    "depth": 32, "num_heads": 16, "patch_size": 14, "spatial_merge_size": 2, "layer_norm_eps": 1e-6,
    "image_size": 560,  # GGUF needs the key, and nothing depends on it.
}
# fmt: on


class Config(_native.Config):
    hf_defaults: ClassVar = DEFAULTS | {
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "hidden_act": "quick_gelu",
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        width = hf_config["embed_dim"]  # Its `hidden_size` is the language model's.
        own = {"width": width, "hidden_width": int(width * hf_config["mlp_ratio"])}
        return super().hf_settings(hf_config) | own


class Tower(nn.Module):
    def __init__(self, c: _native.Config) -> None:
        self.patch_embd = nn.PatchEmbedding(c.patch_size, c.width, frames=2)
        self.blk = [_vit.Block(c, stacked=False) for _ in range(c.layers)]
        self.post_ln = c.norm()


def _third(number: int) -> nn.Source:
    return nn.Source("tower.blocks.{}.attn.qkv", lambda values, _: np.split(values, 3)[number])


class Model(_native.Encoder):
    config_type: ClassVar[type[Any]] = Config
    projector_type = "qwen2vl_merger"
    hf_classes = ("Qwen2VLForConditionalGeneration",)
    hf_names: ClassVar = {
        **_native.NAMES,
        **{f"v.blk.{{}}.attn_{name}": _third(number) for number, name in enumerate("qkv")},
        "v.post_ln": "tower.merger.ln_q",
        "mm.{}": "tower.merger.mlp.{}",
    }

    def __init__(self, c: _native.Config) -> None:
        super().__init__(c)
        width = c.width * c.merge**2
        self.v = Tower(c)
        self.mm = _vit.Group({"0": nn.Linear(width, width), "2": nn.Linear(width, c.output_width)})

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        x = self.blocks(self.v.patch_embd(pixels), *pixels.shape[:2])
        x = self.squares(self.v.post_ln(x), pixels).join_heads()
        return self.mm["2"](nn.gelu(self.mm["0"](x)))

    def blocks(self, x: nn.Tensor, rows: int, columns: int) -> nn.Tensor:
        rotate = _vit.rotation(self.angles(rows, columns))
        for block in self.v.blk:
            x = block(x, rotate)
        return x
