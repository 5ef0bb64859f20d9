"""LFM2-VL: a small image in its own shape, or tiles and a thumbnail, through SigLIP 2."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

from . import _native, _vit

if TYPE_CHECKING:
    from PIL.Image import Image


class Config(_vit.Config):
    """`image_size` is that of the table of positions."""

    hf_requires: ClassVar = {"hidden_act": ("gelu_pytorch_tanh",)}

    filter: nn.Filter = nn.key("image_resize_algo", default="bilinear")
    merge: int = nn.key("projector.scale_factor", default=2, gt=0, le=8)
    tile_size: int = nn.key("preproc_tile_size", default=512, gt=0, le=4096)
    least_tiles: int = nn.key("preproc_min_tiles", default=2, gt=0)
    most_tiles: int = nn.key("preproc_max_tiles", default=10, gt=0, le=64)
    tolerance: float = nn.key("preproc_max_pixels_tolerance", default=2.0, ge=0)
    """An image is cut into tiles if it has over so many times `most_tokens`."""
    # llama.cpp's files have none of these.
    least_tokens: int = nn.key("image_min_tokens", default=64, gt=0)
    most_tokens: int = nn.key("image_max_tokens", default=256, gt=0)
    thumbnail: bool = nn.key("thumbnail", default=True)
    projector_width: int = nn.key("projector_width", gt=0, exclude=True)

    @model_validator(mode="after")
    def _check_tiles(self) -> "Config":
        if self.tile_size % (self.patch_size * self.merge):
            raise ValueError(f"a tile of {self.tile_size} pixels is no whole number of tokens")
        if self.least_tiles > self.most_tiles or self.least_tokens > self.most_tokens:
            raise ValueError("the limits on tiles or tokens are out of order")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        whole, processor = hf_config["whole"], hf_config["processor"]
        _vit.require_settings(whole, {"projector_hidden_act": "gelu"})
        names = {
            "tile_size": "tile_size", "least_tiles": "min_tiles", "most_tiles": "max_tiles",
            "tolerance": "max_pixels_tolerance", "least_tokens": "min_image_tokens",
            "most_tokens": "max_image_tokens", "thumbnail": "use_thumbnail",
        }  # fmt: skip
        own = {ours: processor[theirs] for ours, theirs in names.items() if theirs in processor}
        if not processor.get("do_image_splitting", True):
            own |= {"least_tiles": 1, "most_tiles": 1}
        return {
            **super().hf_settings(hf_config),
            **own,
            "image_size": math.isqrt(hf_config["num_patches"]) * hf_config["patch_size"],
            "merge": whole.get("downsample_factor", 2),
            "projector_width": whole.get("projector_hidden_size", 2560),
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        width = shapes.get("mm.1.weight", (1,))[0]
        return super().shape_settings(shapes) | {"projector_width": width}


class Projector(_vit.Group):
    def __init__(self, c: Config) -> None:
        width, hidden = c.width * c.merge**2, c.projector_width
        super().__init__({"1": nn.Linear(width, hidden), "2": nn.Linear(hidden, c.output_width)})
        self.input_norm = nn.optional(nn.LayerNorm(width, 1e-5))

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self["2"](nn.gelu(self["1"](self.input_norm(x) if self.input_norm else x)))


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "lfm2"
    placeholders = ("<image>",)
    hf_classes = ("Lfm2VlForConditionalGeneration",)
    hf_text_defaults: ClassVar = {"model_type": "lfm2"}
    hf_names: ClassVar = {
        **_vit.NAMES,
        "v.patch_embd.weight": nn.Source("tower.embeddings.patch_embedding.weight", _vit.by_colour),
        "mm.input_norm": "projector.layer_norm",
        "mm.{}": "projector.linear_{}",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v, self.mm = _vit.SigLIP(c), Projector(c)
        self.spare = (f"v.blk.{c.layers}.",)
        self._unit = c.patch_size * c.merge

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        down, across = (_antialiased(count, self.config.side) for count in pixels.shape[:2])
        x = self.v.patch_embd(pixels) + _vit.resampled(self.v.position_embd(), down, across)
        for block in self.v.blk:
            x = block(x)
        return self.mm(self.squares(self.v.post_ln(x), pixels).join_heads())

    @property
    def tile(self) -> nn.Tile:
        return nn.Tile(*[self.config.tile_size // self._unit] * 2)

    @property
    def most_tokens(self) -> int:
        c = self.config
        return max(super().most_tokens, _native.most_tokens(c.least_tokens, c.most_tokens))

    def largest_tile(self) -> tuple[nn.Tile, tuple[int, int]]:
        side = max(self.tile.rows, math.ceil(math.sqrt(self.config.most_tokens)))
        return nn.Tile(side, side), (side * self.config.merge, side * self.config.merge)

    def limit_tokens(self, least: int, most: int) -> None:
        """With a most, an image is one tile, and not several of that size."""
        c = self.config
        c.most_tokens = most or max(c.most_tokens, least)
        c.least_tokens = least or min(c.least_tokens, c.most_tokens)
        if most:
            c.least_tiles = c.most_tiles = 1

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        columns, rows = self._grid(width, height)
        parts: list[str | nn.Tile] = []
        for row, column in np.ndindex(rows, columns):
            parts += [f"<|img_row_{row + 1}_col_{column + 1}|>", self.tile]
        if not parts:
            parts = [self._fit(width, height)]
        elif self.config.thumbnail:
            parts += ["<|img_thumbnail|>", self._fit(width, height)]
        return ["<|image_start|>", *parts, "<|image_end|>"]

    def cut(self, image: "Image") -> "list[Image]":
        (columns, rows), size = self._grid(*image.size), self.config.tile_size
        tiles = _vit.tiles(self.resize(image, columns * size, rows * size), size) if rows else []
        if tiles and not self.config.thumbnail:
            return tiles
        whole = self._fit(*image.size)
        return [*tiles, self.resize(image, whole.columns * self._unit, whole.rows * self._unit)]

    def _fit(self, width: int, height: int) -> nn.Tile:
        c, area = self.config, self._unit**2
        limits = c.least_tokens * area, c.most_tokens * area
        return _native.smart_resize(width, height, self._unit, *limits, shortest=1)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The columns and rows of tiles whose shape is nearest to the image's, or zeros."""
        c, unit = self.config, self._unit
        rounded = math.prod(
            max(c.patch_size, round(side / unit) * unit) for side in (width, height)
        )
        if rounded <= c.most_tokens * unit**2 * c.tolerance:
            return 0, 0

        def misfit(grid: tuple[int, int]) -> tuple[float, int]:
            """Of equal shapes, the largest that the image half fills, or else the smallest."""
            count = math.prod(grid)
            filled = 2 * width * height > count * c.tile_size**2
            return abs(width / height - grid[0] / grid[1]), -count if filled else count

        sides = range(1, c.most_tiles + 1)
        grids = [(x, y) for x in sides for y in sides if c.least_tiles <= x * y <= c.most_tiles]
        best = min(grids, key=misfit)
        return best if best != (1, 1) else (0, 0)


def _antialiased(count: int, side: int) -> _vit.Shares:
    """Linear interpolation from `side` cells, which is widened where there are fewer new ones."""
    distances = np.subtract.outer(_native.centres(count, side), np.arange(side))
    shares = (1 - np.abs(distances) / max(1, side / count)).clip(min=0)
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))
