"""Gemma 3: the image as one square through SigLIP, with each token a mean of patches.

With pan and scan, some crops along a long image follow it.
"""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image


class Config(_vit.Config):
    filter: nn.Filter = nn.key("image_resize_algo", default="bilinear")
    merge: int = nn.key("projector.scale_factor", default=4, gt=0, le=64)
    # llama.cpp has no such keys.
    most_crops: int = nn.key("pan_and_scan.max_num_crops", default=0, ge=0, le=128)
    least_crop: int = nn.key("pan_and_scan.min_crop_size", default=256, gt=0)
    least_ratio: float = nn.key("pan_and_scan.min_ratio_to_activate", default=1.2, ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        processor, size = hf_config["processor"], hf_config["image_size"]
        if (processor["size"]["width"], processor["size"]["height"]) != (size, size):
            raise UnsupportedError("Images of another size than image_size are not supported.")
        tokens = math.isqrt(hf_config["whole"].get("mm_tokens_per_image", 256))
        settings = super().hf_settings(hf_config)
        if processor.get("do_pan_and_scan"):
            settings["most_crops"] = processor.get("pan_and_scan_max_num_crops") or 4
            settings["least_crop"] = processor.get("pan_and_scan_min_crop_size") or 256
            settings["least_ratio"] = processor.get("pan_and_scan_min_ratio_to_activate") or 1.2
        return settings | {"merge": size // hf_config["patch_size"] // tokens}


class Projection(nn.Module):
    def __init__(self, c: Config) -> None:
        self.soft_emb_norm = nn.RMSNorm(c.width, c.epsilon)
        self.input_projection = nn.TransposedLinear(c.width, c.output_width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.input_projection(self.soft_emb_norm(x))


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "gemma3"
    placeholders = ("<start_of_image>",)
    bidirectional = True
    hf_classes = ("Gemma3ForConditionalGeneration",)
    hf_names: ClassVar = {
        **_vit.NAMES,
        "mm.soft_emb_norm": "projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "projector.mm_input_projection_weight",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v, self.mm = _vit.SigLIP(c), Projection(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        squares = self.squares(self.v(pixels), pixels)
        shares = nn.constant(np.full(squares.shape[:2], 1 / squares.shape[1]))
        return self.mm(nn.blend(squares, shares))

    def limit_tokens(self, least: int, most: int) -> None:
        """A most that has room for the image and two crops turns pan and scan on."""
        if least or most < self.most_tokens:
            raise UnsupportedError(
                f"Gemma 3 takes {self.most_tokens} tokens for an image and for each crop. Leave "
                "out --image-min-tokens, and give at least that many as --image-max-tokens."
            )
        crops = most // self.most_tokens - 1
        self.config.most_crops = crops if crops > 1 else 0

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        square: list[str | nn.Tile] = ["\n\n<start_of_image>", self.tile, "<end_of_image>\n\n"]
        if not (crops := self._crops(width, height)):
            return square
        parts = ["Here is the original image ", *square]
        parts += [" and here are some crops to help you see better"]
        return parts + [" ", *square] * len(crops)

    def cut(self, image: "Image") -> "list[Image]":
        size, crops = self.config.image_size, map(image.crop, self._crops(*image.size))
        return [self.resize(one, size, size) for one in (image, *crops)]

    def _crops(self, width: int, height: int) -> list[tuple[int, int, int, int]]:
        """Nearly square boxes, side by side along the longer side."""
        c, longer, shorter = self.config, max(width, height), min(width, height)
        if not c.most_crops or longer / shorter < c.least_ratio:
            return []
        count = min(int(longer / shorter + 0.5), longer // c.least_crop)
        step = math.ceil(longer / min(max(count, 2), c.most_crops))
        if min(step, shorter) < c.least_crop:
            return []
        spans = [(start, min(start + step, longer)) for start in range(0, longer, step)]
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name == "mm.soft_emb_norm.weight" else values
