"""Qwen3-VL: the image in its own shape, with features of some early layers beside the last's."""

import functools
import math
import operator
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_BASE = 10000.0


class Config(_vit.Config):
    hf_requires: ClassVar = {**_vit.Config.hf_requires, "temporal_patch_size": (2,)}

    merge: int = nn.key("spatial_merge_size", hf="spatial_merge_size", default=2, gt=0, le=8)
    tapped: list[bool] = nn.key("is_deepstack_layers", default=[])
    # llama.cpp's files have neither. These are the released models' least, and llama.cpp's most.
    least_pixels: int = nn.key("image_min_pixels", default=1 << 16, gt=0)
    most_pixels: int = nn.key("image_max_pixels", default=1 << 22, gt=0, le=1 << 26)

    @model_validator(mode="after")
    def _check_sizes(self) -> "Config":
        if self.width % (4 * self.heads):
            raise ValueError(f"{self.heads} heads of a width of {self.width} cannot rotate")
        if any(self.tapped[self.layers :]) or self.least_pixels > self.most_pixels:
            raise ValueError("the deepstack layers or the limits on pixels are out of order")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        processor, layers = hf_config["processor"], hf_config["depth"]
        side = math.isqrt(hf_config["num_position_embeddings"])
        return super().hf_settings(hf_config) | {
            "layers": layers,
            "image_size": side * hf_config["patch_size"],
            "tapped": [
                n in hf_config["deepstack_visual_indexes"] for n in range(min(layers, 1024))
            ],
            "least_pixels": processor.get("min_pixels") or processor["size"]["shortest_edge"],
            "most_pixels": processor.get("max_pixels") or processor["size"]["longest_edge"],
        }


class Tap(nn.Module):
    def __init__(self, c: Config) -> None:
        width = c.width * c.merge**2
        self.norm = c.norm(width)
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, c.output_width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.fc2(nn.gelu(self.fc1(self.norm(x))))


class Tower(_vit.Tower):
    def __init__(self, c: Config) -> None:
        super().__init__(c, frames=2, stacked=True)
        self.deepstack = _vit.Group({str(n): Tap(c) for n, on in enumerate(c.tapped) if on})
        self.post_ln = c.norm()


def _frame(number: int) -> nn.Source:
    return nn.Source("tower.patch_embed.proj.weight", lambda values, _: values[:, :, number])


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "qwen3vl_merger"
    placeholders = ("<|vision_start|><|image_pad|><|vision_end|>",)
    spatial = True
    hf_classes = ("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration")
    hf_names: ClassVar = {
        "v.patch_embd": "tower.patch_embed.proj",
        "v.patch_embd.weight": _frame(0),
        "v.patch_embd.weight.{}": _frame(1),
        "v.position_embd": "tower.pos_embed",
        **nn.by_layer(
            "tower.blocks.{}.",
            ours="v.blk.{}.",
            ln1="norm1",
            attn_qkv="attn.qkv",
            attn_out="attn.proj",
            ln2="norm2",
            ffn_up="mlp.linear_fc1",
            ffn_down="mlp.linear_fc2",
        ),
        **nn.by_layer(
            "taps.{}.", ours="v.deepstack.{}.", norm="norm", fc1="linear_fc1", fc2="linear_fc2"
        ),
        "v.post_ln": "tower.merger.norm",
        "mm.{}": "tower.merger.{}",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        width = c.width * c.merge**2
        self.v = Tower(c)
        self.mm = _vit.Group({"0": nn.Linear(width, width), "2": nn.Linear(width, c.output_width)})
        self._tapped = [layer for layer, on in enumerate(c.tapped) if on]
        self.depth = 1 + len(self._tapped)
        self._unit = c.patch_size * c.merge

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        rows, columns, _ = pixels.shape
        x = self.v.patch_embd(pixels) + self._positions(rows, columns)
        rotate, taps = self._rotation(rows, columns), []
        for layer, block in enumerate(self.v.blk):
            x = block(x, rotate)
            if layer in self._tapped:
                taps.append(self.v.deepstack[str(layer)](self.squares(x, pixels).join_heads()))
        x = self.squares(self.v.post_ln(x), pixels).join_heads()
        return functools.reduce(nn.join, taps, self.mm["2"](nn.gelu(self.mm["0"](x))))

    def _positions(self, rows: int, columns: int) -> nn.Tensor:
        """The learned table, stretched from corner to corner."""
        side, table = self.config.side, self.v.position_embd()

        def neighbours(count: int) -> list[tuple[Any, Any]]:
            beyond, before = np.modf(np.linspace(0, side - 1, count))
            return [(before, 1 - beyond), ((before + 1).clip(max=side - 1), beyond)]

        corners = (
            nn.take(table, np.add.outer(y * side, x).ravel())
            * nn.constant(np.outer(y_share, x_share).reshape(-1, 1))
            for y, y_share in neighbours(rows)
            for x, x_share in neighbours(columns)
        )
        return functools.reduce(operator.add, corners)

    def _rotation(self, rows: int, columns: int) -> _vit.Rotation:
        """RoPE, in which half of the pairs turn by a patch's row, and half by its column."""
        pairs = self.config.width // self.config.heads // 2
        speeds = _ROPE_BASE ** -(np.arange(0, pairs, 2) / pairs)
        angles = (np.indices((rows, columns)).reshape(2, -1).T[..., None] * speeds).reshape(
            -1, 1, pairs
        )
        cosines = nn.constant(np.concatenate([np.cos(angles)] * 2, axis=2))
        sines = nn.constant(np.concatenate([-np.sin(angles), np.sin(angles)], axis=2))
        return lambda x: x * cosines + nn.join(*x.split(pairs, pairs)[::-1]) * sines

    @property
    def most_tokens(self) -> int:
        """Rounding takes the longest images beyond the limits."""
        least, most = (
            n / self._unit**2 for n in (self.config.least_pixels, self.config.most_pixels)
        )
        return int(max(most, 15 * math.sqrt(most), least + 15 * math.sqrt(least) + 1))

    def limit_tokens(self, least: int, most: int) -> None:
        c, area = self.config, self._unit**2
        c.most_pixels = most * area or max(c.most_pixels, least * area)
        c.least_pixels = least * area or min(c.least_pixels, c.most_pixels)

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return ["<|vision_start|>", self._tile(width, height), "<|vision_end|>"]

    def cut(self, image: "Image") -> "list[Image]":
        tile = self._tile(*image.size)
        return [self.resize(image, tile.columns * self._unit, tile.rows * self._unit)]

    def _tile(self, width: int, height: int) -> nn.Tile:
        c, unit, sides = self.config, self._unit, (height, width)
        grid = [round(side / unit) for side in sides]
        if math.prod(grid) * unit**2 > c.most_pixels:
            shrink = math.sqrt(width * height / c.most_pixels)
            grid = [max(1, math.floor(side / shrink / unit)) for side in sides]
        elif math.prod(grid) * unit**2 < c.least_pixels:
            growth = math.sqrt(c.least_pixels / (width * height))
            grid = [math.ceil(side * growth / unit) for side in sides]
        return nn.Tile(*grid)

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored) or ""
        tap = re.match(r"tower\.deepstack_merger_list\.(\d+)", name)
        if tap and int(tap[1]) < len(self._tapped):
            return f"taps.{self._tapped[int(tap[1])]}{name[tap.end() :]}"
        name = name.replace("merger.linear_fc1", "merger.0")
        return name.replace("merger.linear_fc2", "merger.2") or None
