"""Gemma 3: the image as one square through SigLIP, with each token a mean of patches."""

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

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        processor, size = hf_config["processor"], hf_config["image_size"]
        if processor.get("do_pan_and_scan"):
            raise UnsupportedError("do_pan_and_scan is not supported.")
        if (processor["size"]["width"], processor["size"]["height"]) != (size, size):
            raise UnsupportedError("Images of another size than image_size are not supported.")
        tokens = math.isqrt(hf_config["whole"].get("mm_tokens_per_image", 256))
        return super().hf_settings(hf_config) | {"merge": size // hf_config["patch_size"] // tokens}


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

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return ["\n\n<start_of_image>", self.tile, "<end_of_image>\n\n"]

    def cut(self, image: "Image") -> "list[Image]":
        return [self.resize(image, self.config.image_size, self.config.image_size)]

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name == "mm.soft_emb_norm.weight" else values
