"""LLaVA and Moondream 2: CLIP or SigLIP, and then an MLP.

LLaVA 1.5 sees an image's middle square, and Moondream all of it as a square. LLaVA 1.6 sees that
square and then a grid of crops, with a learned newline after each row of its patches.
"""

import functools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _anyres, _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_MAX_CROPS = 16


class Config(_vit.Config):
    """`layers` are those that run. A checkpoint has further ones, and some files do."""

    hf_defaults: ClassVar = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
    hf_requires: ClassVar = {**_vit.Config.hf_requires, "model_type": ("clip_vision_model",)}

    # Without this key, llama.cpp runs one layer fewer than a file's block_count.
    read_after: list[int] = nn.key("feature_layer", default=[])
    fitting: str = nn.key("image_aspect_ratio", default="square")
    pinpoints: list[int] = nn.key("image_grid_pinpoints", default=[], max_length=128)
    joining: str = nn.key("mm_patch_merge_type", default="spatial_unpad")
    siglip: bool = nn.key("siglip", default=False, exclude=True)
    projector_width: int = nn.key("projector_width", default=0, ge=0, exclude=True)

    @model_validator(mode="after")
    def _check_version(self) -> "Config":
        if self.siglip and not self.read_after:  # Its last layer is a copy, for llama.cpp to skip.
            self.layers = max(1, self.layers - 1)
        if self.read_after not in ([], [self.layers]) or self.merge > 1:
            raise ValueError("features of several layers are not supported")
        if self.grids and self.joining != "spatial_unpad":
            raise ValueError(f"mm_patch_merge_type {self.joining!r:.40} is not supported")
        size = self.image_size
        for grid in self.grids:
            whole = size % self.patch_size == 0 and all(n > 0 and n % size == 0 for n in grid)
            if not whole or math.prod(grid) > _MAX_CROPS * size**2:
                raise ValueError(f"a grid of {grid} pixels is not 1 to {_MAX_CROPS} whole crops")
        return self

    @property
    def grids(self) -> list[_anyres.Size]:
        sides = self.pinpoints if any(self.pinpoints) else []
        return list(zip(sides[::2], sides[1::2], strict=True))

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        whole, processor, size = hf_config["whole"], hf_config["processor"], hf_config["image_size"]
        usual = {"projector_hidden_act": "gelu", "vision_feature_select_strategy": "default"}
        _vit.require_settings(whole, usual)
        if not isinstance(layer := whole.get("vision_feature_layer", -2), int):
            raise UnsupportedError("Features of several layers are not supported.")
        given = [processor["size"], processor["crop_size"]]
        sizes = {n for one in given for n in (one.values() if isinstance(one, dict) else [one])}
        if sizes - {None} != {size} or processor.get("do_center_crop") is False:
            raise UnsupportedError("Only a crop of image_size from the middle is supported.")
        layers = layer % (settings["layers"] + 1)
        settings |= {"layers": layers, "read_after": [layers]}
        if whole["model_type"] != "llava_next":
            return settings | {"fitting": "pad" if processor.get("do_pad") else "square"}
        sides = [n for height, width in whole["image_grid_pinpoints"] for n in (width, height)]
        return settings | {"fitting": "anyres", "pinpoints": sides, "joining": "spatial_unpad"}

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        siglip = "v.class_embd" not in shapes and "v.post_ln.weight" in shapes
        settings = super().shape_settings(shapes) | {"siglip": siglip}
        if len(shape := shapes.get("mm.2.weight", ())) == 2:
            # Older files have the width of CLIP's own projection as projection_dim.
            settings["projection_dim"], settings["projector_width"] = shape
        return settings


class CLIP(_vit.Tower):
    def __init__(self, c: Config) -> None:
        super().__init__(c, positions=1 + c.side**2)
        self.class_embd = nn.Weight(c.width)
        self.pre_ln = c.norm()

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        x = nn.stack(nn.table(self.class_embd), self.patch_embd(pixels))
        x = self.pre_ln(x + self.position_embd())
        for block in self.blk:
            x = block(x)
        return nn.take(x, range(1, x.shape[0]))


class Newline(nn.Module):
    def __init__(self, c: Config) -> None:
        self.image_newline: nn.Weight | None = nn.Weight(c.output_width, optional=True)


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "mlp"
    placeholders = ("<image>",)
    hf_classes = ("LlavaForConditionalGeneration", "LlavaNextForConditionalGeneration")
    hf_names: ClassVar = {
        **_vit.NAMES,
        "v.class_embd": "tower.embeddings.class_embedding",
        "v.pre_ln": "tower.pre_layrnorm",
        "v.image_newline": "image_newline",
        "mm.{}": "projector.{}",
    }
    hf_text_defaults: ClassVar = {
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32,
        "intermediate_size": 11008, "num_attention_heads": 32, "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
    }  # fmt: skip

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        hidden = c.projector_width or c.output_width
        self.v = _vit.SigLIP(c) if c.siglip else CLIP(c)
        self.mm = _vit.Group(
            {"0": nn.Linear(c.width, hidden), "2": nn.Linear(hidden, c.output_width)}
        )
        self.spare = (f"v.blk.{c.layers}.",)
        if c.grids:  # Older files have `model.image_newline`, and the oldest none.
            self.newlines = _vit.Group({"v": Newline(c), "model": Newline(c)})
            self.newlines.flat = True

    @property
    def _newline(self) -> nn.Weight | None:
        return next(filter(None, (one.image_newline for one in self.layers_of(Newline))), None)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        activation = nn.gelu_tanh if self.config.siglip else nn.gelu
        return self.mm["2"](activation(self.mm["0"](self.v(pixels))))

    def embed_tile(self, pixels: nn.Tensor, tile: nn.Tile) -> nn.Tensor:
        (rows, columns, values), side = pixels.shape, self.config.side
        if tile == self.tile and (rows, columns) == (side, side):
            return self.embed(pixels)
        numbers = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
        crops = numbers.swapaxes(1, 2).reshape(-1, side, side)
        patches = nn.view(pixels, (rows * columns, values))
        x = functools.reduce(nn.stack, [self.embed(nn.take(patches, crop)) for crop in crops])
        places = crops.argsort(axis=None).reshape(rows, columns)
        kept = tile.columns - 1 if self._newline else tile.columns
        places = places[(rows - tile.rows) // 2 :, (columns - kept) // 2 :][: tile.rows, :kept]
        if self._newline:
            places = np.pad(places, ((0, 0), (0, 1)), constant_values=x.shape[0])
            x = nn.stack(x, nn.table(self._newline))
        return nn.take(x, places.ravel())

    @property
    def most_tokens(self) -> int:
        tile, _ = self.largest_tile()
        return tile.rows * tile.columns

    def largest_tile(self) -> tuple[nn.Tile, tuple[int, int]]:
        c = self.config
        grids = [(height // c.patch_size, width // c.patch_size) for width, height in c.grids]
        rows, columns = max(grids or [(c.side, c.side)], key=lambda one: one[0] * (one[1] + 1))
        return nn.Tile(rows, columns + 1 if self._newline else columns), (rows, columns)

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        c, size = self.config, (width, height)
        if not c.grids:
            return [self.tile]
        across, down = (side // c.patch_size for side in _anyres.best_grid(size, c.grids))
        columns, rows = _anyres.unpadded(size, (across, down))
        grid = nn.Tile(rows, columns + 1 if self._newline else columns)
        return [self.tile, grid] if grid.rows and grid.columns else [self.tile]

    def cut(self, image: "Image") -> "list[Image]":
        c, size = self.config, self.config.image_size
        if c.grids:
            grid = _anyres.best_grid(image.size, c.grids)
            within = self.resize(image, *_anyres.fitted(image.size, grid))
            return [self.resize(image, size, size), _padded(within, grid, (0, 0, 0))]
        if c.fitting == "pad":
            image = image.reduce(
                -(-max(image.size) // 8192)
            )  # A long image's square would be vast.
            side, colour = max(image.size), tuple(int(255 * one) for one in c.mean)
            return [self.resize(_padded(image, (side, side), colour), size, size)]
        if c.siglip:
            return [self.resize(image, size, size)]
        width, height = (int(size * side / min(image.size)) for side in image.size)
        x, y = (width - size) // 2, (height - size) // 2
        return [self.resize(image, width, height).crop((x, y, x + size, y + size))]

    def usual_hf_name(self, stored: str) -> str | None:
        if stored.endswith("image_newline"):
            return "image_newline"
        name = super().usual_hf_name(stored) or ""
        layer = re.match(r"tower\.encoder\.layers\.(\d+)\.", name)
        if "post_layernorm" in name or (layer and int(layer[1]) >= self.config.layers):
            return None
        return name.replace("linear_1", "0").replace("linear_2", "2") or None


def _padded(image: "Image", size: _anyres.Size, colour: tuple[int, ...]) -> "Image":
    from PIL import Image

    padded = Image.new("RGB", size, colour)
    padded.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return padded
