"""PaddleOCR-VL: SigLIP on the image in its own shape, with RoPE beside the learned positions."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _native, _vit

_PROJECTOR = re.compile(r"mlp_AR\.|model\.projector\.")


class Config(_native.Config):
    hf_requires = _vit.Config.hf_requires

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """llama.cpp's converter writes the side of the largest image as `image_size`."""
        settings = super().shape_settings(shapes)
        table, patch = (shapes.get(f"v.{name}_embd.weight") for name in ("position", "patch"))
        if table and patch:
            settings["image_size"] = math.isqrt(table[0]) * patch[-1]
        return settings


class Model(_native.Encoder):
    config_type = Config
    projector_type = "paddleocr"
    start, end = "<|IMAGE_START|>", "<|IMAGE_END|>"
    placeholders = (f"{start}<|IMAGE_PLACEHOLDER|>{end}",)
    hf_classes = ("PaddleOCRVLForConditionalGeneration",)
    hf_names: ClassVar = {
        **_vit.NAMES,
        "mm.input_norm": "projector.pre_norm",
        "mm.{}": "projector.linear_{}",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        width = c.width * c.merge**2
        layers = {"1": nn.Linear(width, width), "2": nn.Linear(width, c.output_width)}
        self.v = _vit.SigLIP(c)
        self.mm = _vit.Group({"input_norm": nn.LayerNorm(c.width, 1e-5), **layers})

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        v, side, grid = self.v, self.config.side, pixels.shape[:2]
        shares = (_native.linear(_native.centres(count, side), side) for count in grid)
        x = v.patch_embd(pixels) + _vit.resampled(v.position_embd(), *shares)
        rotate = _vit.rotation(self.angles(*grid))
        for block in v.blk:
            x = block(x, rotate)
        x = self.squares(self.mm["input_norm"](v.post_ln(x)), pixels).join_heads()
        return self.mm["2"](nn.gelu(self.mm["1"](x)))

    def fit(self, width: int, height: int) -> nn.Tile:
        shorter = min(width, height, self.unit)
        return super().fit(round(width * self.unit / shorter), round(height * self.unit / shorter))

    def usual_hf_name(self, stored: str) -> str | None:
        if "packing_position_embedding" in stored:  # Published checkpoints have it, unused.
            return None
        stored = _PROJECTOR.sub("connector.", stored)
        return super().usual_hf_name(stored.replace("visual.vision_model.", "vision_model."))
