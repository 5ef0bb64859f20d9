"""Idefics3 and SmolVLM: a grid of tiles and then the whole image, through SigLIP."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_AROUND = "<fake_token_around_image>"
_MAX_TILES_ALONG = 16


class Config(_vit.Config):
    hf_defaults: ClassVar = {
        **_vit.Config.hf_defaults, "hidden_size": 1152, "intermediate_size": 3072,
        "num_hidden_layers": 12, "num_attention_heads": 16,
    }  # fmt: skip

    filter: nn.Filter = nn.key("image_resize_algo", default="lanczos")
    longest: int = nn.key("preproc_image_size", default=0, ge=0, le=4096)
    """What an image's longer side becomes before it is cut. In older files it is one tile."""
    splits: bool = nn.key("image_splitting", default=True)

    @model_validator(mode="after")
    def _check_tiles(self) -> "Config":
        if self.longest > _MAX_TILES_ALONG * self.image_size:
            raise ValueError(f"{self.longest} pixels are over {_MAX_TILES_ALONG} tiles")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        processor = hf_config["processor"]
        if processor["max_image_size"]["longest_edge"] != hf_config["image_size"]:
            raise UnsupportedError("Tiles of another size than image_size are not supported.")
        return super().hf_settings(hf_config) | {
            "merge": hf_config["whole"].get("scale_factor", 2),
            "longest": processor["size"]["longest_edge"],
            "splits": processor.get("do_image_splitting", True),
        }


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "idefics3"
    placeholders = ("<image>",)
    hf_classes = ("Idefics3ForConditionalGeneration", "SmolVLMForConditionalGeneration")
    hf_text_defaults: ClassVar = {"model_type": "llama"}
    hf_names: ClassVar = {**_vit.NAMES, "mm.model.fc": "projector.modality_projection.proj"}

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v = _vit.SigLIP(c)
        self.mm = _vit.Group({"model.fc": nn.Linear(c.width * c.merge**2, c.output_width)})

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        return self.mm["model.fc"](self.squares(self.v(pixels), pixels).join_heads())

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        columns, rows = self._grid(*self._scaled(width, height))
        parts: list[str | nn.Tile] = []
        before = ""
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                parts += [f"{before}{_AROUND}<row_{row + 1}_col_{column + 1}>", self.tile]
                before = "\n" * (column == columns - 1)
        return [*parts, f"{before * 2}{_AROUND}<global-img>", self.tile, _AROUND]

    def cut(self, image: "Image") -> "list[Image]":
        size, scaled = self.config.image_size, self._scaled(*image.size)
        columns, rows = self._grid(*scaled)
        image = self.resize(self.resize(image, *scaled), columns * size, rows * size)
        tiles = _vit.tiles(image, size)
        return [*tiles, self.resize(image, size, size)] if tiles[1:] else tiles

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """The shorter side becomes even."""
        if not (longest := self.config.longest):
            return self.config.image_size, self.config.image_size
        shorter = _shorter(longest, width, height)
        shorter = max(shorter + shorter % 2, 1)
        return (longest, shorter) if width >= height else (shorter, longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows. The image is stretched to fill them."""
        if not self.config.splits:
            return 1, 1
        size = self.config.image_size
        along = math.ceil(max(width, height) / size)
        across = max(math.ceil(_shorter(along * size, width, height) / size), 1)
        return (along, across) if width >= height else (across, along)


def _shorter(longer: int, width: int, height: int) -> int:
    """The other side of an image of this shape, with transformers' rounding."""
    return int(longer / (width / height) if width >= height else longer * (width / height))
