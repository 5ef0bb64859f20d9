"""What encoders after Qwen2-VL share: one tile in the image's own shape, and a RoPE of two axes."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_BASE = 10000.0


def _frame(number: int) -> nn.Source:
    return nn.Source("tower.patch_embed.proj.weight", lambda values, _: values[:, :, number])


NAMES: nn.Names = {
    "v.patch_embd": "tower.patch_embed.proj",
    "v.patch_embd.weight": _frame(0),
    "v.patch_embd.weight.{}": _frame(1),
    **nn.by_layer(
        "tower.blocks.{}.",
        ours="v.blk.{}.",
        ln1="norm1",
        attn_qkv="attn.qkv",
        attn_q_norm="attn.q_norm",
        attn_k_norm="attn.k_norm",
        attn_out="attn.proj",
        ln2="norm2",
        ffn_gate="mlp.gate_proj",
        ffn_up=("mlp.up_proj", "mlp.fc1"),
        ffn_down=("mlp.down_proj", "mlp.fc2"),
    ),
}


class Config(_vit.Config):
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **_vit.Config.hf_requires,
        "temporal_patch_size": (2,),
    }

    layers: int = nn.key("block_count", hf=("depth", "num_hidden_layers"), gt=0, le=1024)
    merge: int = nn.key("spatial_merge_size", hf="spatial_merge_size", default=2, gt=0, le=8)
    # Most of llama.cpp's files have neither. These are Qwen2-VL's least, and llama.cpp's most.
    least_pixels: int = nn.key("image_min_pixels", default=4 * 28**2, gt=0)
    most_pixels: int = nn.key("image_max_pixels", default=4096 * 28**2, gt=0, le=1 << 26)

    @model_validator(mode="after")
    def _check_sizes(self) -> "Config":
        if self.width % (4 * self.heads):
            raise ValueError(f"{self.heads} heads of a width of {self.width} cannot rotate")
        if self.least_pixels > self.most_pixels:
            raise ValueError("the limits on pixels are out of order")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if (base := nn.hf_rope(hf_config)["rope_theta"]) != _ROPE_BASE:
            raise UnsupportedError(f"A vision encoder's rope_theta of {base} is not supported.")
        processor = hf_config["processor"]
        return super().hf_settings(hf_config) | {
            "least_pixels": processor.get("min_pixels") or processor["size"]["shortest_edge"],
            "most_pixels": processor.get("max_pixels") or processor["size"]["longest_edge"],
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        """llama.cpp's converters write 0 or another layer's width as `feed_forward_length`."""
        settings = super().shape_settings(shapes)
        if len(up := shapes.get("v.blk.0.ffn_up.weight", ())) == 2:
            settings["feed_forward_length"] = up[1] if settings["swapped"] else up[0]
        return settings


class Downsample(nn.Module):
    """A strided convolution, from `squares` of patches to one row for each."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        self.weight = nn.Weight(outputs, inputs, side, side, exact=True)
        self.bias = nn.Weight(outputs)

    def __call__(self, squares: nn.Tensor) -> nn.Tensor:
        kernel = self.weight.reshape(self.weight.shape[0], -1)
        return nn.ggml("mul_mat", kernel, squares.mT.join_heads()) + self.bias


class Encoder(_vit.Encoder):
    spatial = True
    start, end = "<|vision_start|>", "<|vision_end|>"
    placeholders = (f"{start}<|image_pad|>{end}",)

    @property
    def unit(self) -> int:
        """The pixels along the side of a token."""
        return int(self.config.patch_size * self.config.merge)

    @property
    def most_tokens(self) -> int:
        c, area = self.config, self.unit**2
        return most_tokens(c.least_pixels / area, c.most_pixels / area)

    def limit_tokens(self, least: int, most: int) -> None:
        c, area = self.config, self.unit**2
        c.most_pixels = most * area or max(c.most_pixels, least * area)
        c.least_pixels = least * area or min(c.least_pixels, c.most_pixels)

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return [self.start, self.fit(width, height), self.end]

    def cut(self, image: "Image") -> "list[Image]":
        tile = self.fit(*image.size)
        return [self.resize(image, tile.columns * self.unit, tile.rows * self.unit)]

    def fit(self, width: int, height: int) -> nn.Tile:
        c = self.config
        return smart_resize(width, height, self.unit, c.least_pixels, c.most_pixels)

    def angles(self, rows: int, columns: int) -> NDArray[np.floating]:
        """Half of a head's pairs turn by a patch's row, and half by its column."""
        pairs = self.config.width // self.config.heads // 2
        speeds = _ROPE_BASE ** -(np.arange(0, pairs, 2) / pairs)
        places = np.indices((rows, columns)).reshape(2, -1).T
        return np.reshape(np.multiply.outer(places, speeds), (-1, pairs))


def most_tokens(least: float, most: float) -> int:
    """The most of `smart_resize`, whose rounding takes the longest images beyond these limits."""
    return int(max(most, 15 * math.sqrt(most), least + 15 * math.sqrt(least) + 1))


def smart_resize(
    width: int, height: int, unit: int, least: int, most: int, *, shortest: int = 0
) -> nn.Tile:
    """The grid of squares of `unit` pixels that is nearest to a size, within limits on pixels."""
    sides = height, width
    grid = [max(shortest, round(side / unit)) for side in sides]
    if math.prod(grid) * unit**2 > most:
        shrink = math.sqrt(width * height / most)
        grid = [max(1, math.floor(side / shrink / unit)) for side in sides]
    elif math.prod(grid) * unit**2 < least:
        growth = math.sqrt(least / (width * height))
        grid = [math.ceil(side * growth / unit) for side in sides]
    return nn.Tile(*grid)


def centres(count: int, side: int) -> NDArray[np.floating]:
    """Where the centres of `count` cells lie, among `side` cells that cover the same length."""
    return (np.arange(count) + 0.5) * side / count - 0.5


def linear(places: NDArray[np.floating], side: int) -> _vit.Shares:
    """Linear interpolation at these places."""
    return np.stack([np.interp(places, np.arange(side), one) for one in np.eye(side)], axis=1)
