"""What Gemma 4's two encoders share: an image is scaled to fill a budget of tokens."""

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_CAUSAL_WIDTHS = 1536, 2560  # Those of E2B and E4B.
_PARTS = re.compile(r"(model\.)?(vision_tower|vision_embedder|embed_vision)\.")


class Config(nn.ImageConfig):
    """`image_size` is a key that files must have, and counts for nothing."""

    hf_defaults: ClassVar[Mapping[str, Any]] = {"image_size": 224, "rms_norm_eps": 1e-6}
    harmless_keys: ClassVar[tuple[str, ...]] = ("use_gelu", "use_silu")  # It is always GELU.

    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="rms_norm_eps", ge=0, le=1)
    merge: int = nn.key("projector.scale_factor", hf="pooling_kernel_size", default=3, gt=0, le=16)
    positions: int = nn.key(
        "positions", hf=("position_embedding_size", "mm_posemb_size"), gt=0, exclude=True
    )
    # llama.cpp's files have neither of these.
    budget: int = nn.key("image_max_tokens", default=280, gt=0)
    bidirectional: bool | None = nn.key("bidirectional", default=None)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        whole, processor = hf_config["whole"], hf_config["processor"]
        if whole.get("hidden_size_per_layer_input") and whole["text_config"].get("pad_token_id"):
            raise UnsupportedError("A pad_token_id other than 0 is not supported with images.")
        if not processor.get("do_normalize"):
            processor = processor | {"do_normalize": True, "image_mean": 0, "image_std": 1}
        return super().hf_settings({**hf_config, "processor": processor}) | {
            "budget": processor.get("max_soft_tokens", 280),
            "bidirectional": whole.get("use_bidirectional_attention") == "vision",
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        table = shapes.get("v.position_embd.weight", ())
        return {"positions": table[1] if len(table) == 3 else 1}


class Positions(nn.Module):
    """The sum of an embedding for a patch's column and one for its row."""

    def __init__(self, c: Config) -> None:
        self.weight = nn.Weight(2, c.positions, c.width, exact=True)

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        rows, columns = np.indices(pixels.shape[:2]).reshape(2, -1)
        return nn.take(self.weight[0], columns) + nn.take(self.weight[1], rows)


class Encoder(_vit.Encoder):
    placeholders = ("<|image|>",)
    pad_token = 0  # Its per-layer embeddings are those of an image's tokens.
    spare = ("a.", "mm.a.")  # The encoder of audio.

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        usual = c.output_width not in _CAUSAL_WIDTHS
        self.bidirectional = usual if c.bidirectional is None else c.bidirectional
        self.mm = _vit.Group({"input_projection": nn.Linear(c.width, c.output_width)})

    def project(self, x: nn.Tensor) -> nn.Tensor:
        return self.mm["input_projection"](nn.rms_norm(x, self.config.epsilon))

    @property
    def most_tokens(self) -> int:
        return int(self.config.budget)

    def limit_tokens(self, least: int, most: int) -> None:
        self.config.budget = most or max(least, self.config.budget)

    def largest_tile(self) -> tuple[nn.Tile, tuple[int, int]]:
        rows, merge = math.isqrt(self.most_tokens), self.config.merge
        columns = math.ceil(self.most_tokens / rows)
        return nn.Tile(rows, columns), (rows * merge, columns * merge)

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return ["<|image>", self._fit(width, height), "<image|>"]

    def cut(self, image: "Image") -> "list[Image]":
        tile, unit = self._fit(*image.size), self.config.patch_size * self.config.merge
        return [self.resize(image, tile.columns * unit, tile.rows * unit)]

    def _fit(self, width: int, height: int) -> nn.Tile:
        budget, unit = self.config.budget, self.config.patch_size * self.config.merge
        scale = math.sqrt(budget * unit**2 / (width * height))
        rows, columns = (int(scale * side / unit) for side in (height, width))
        if rows and columns:
            return nn.Tile(rows, columns)
        along = min(max(width, height) // min(width, height), budget)
        return nn.Tile(1, along) if width > height else nn.Tile(along, 1)

    def usual_hf_name(self, stored: str) -> str | None:
        part = _PARTS.match(stored)
        return part and re.sub(r"\blinear\.|multimodal_embedder\.", "", stored[part.end() :])
