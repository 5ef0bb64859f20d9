"""Qwen3-VL and Qwen3.5. The former gives features of some early layers beside the last's."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn

from . import _native, _vit


class Config(_native.Config):
    tapped: list[bool] = nn.key("is_deepstack_layers", default=[])
    # llama.cpp's files have neither. These are the released models' least, and llama.cpp's most.
    least_pixels: int = nn.key("image_min_pixels", default=1 << 16, gt=0)
    most_pixels: int = nn.key("image_max_pixels", default=1 << 22, gt=0, le=1 << 26)

    @model_validator(mode="after")
    def _check_taps(self) -> "Config":
        if any(self.tapped[self.layers :]):
            raise ValueError(f"the deepstack layers are not among the {self.layers} layers")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        tapped = hf_config.get("deepstack_visual_indexes") or ()
        side = math.isqrt(hf_config["num_position_embeddings"])
        return super().hf_settings(hf_config) | {
            "image_size": side * hf_config["patch_size"],
            "tapped": [n in tapped for n in range(min(hf_config["depth"], 1024))],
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


class Model(_native.Encoder):
    config_type = Config
    projector_type = "qwen3vl_merger"
    hf_classes = tuple(
        f"{name}ForConditionalGeneration"
        for name in ("Qwen3VL", "Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe", "Qwen4Exp")
    )
    hf_names: ClassVar = {
        **_native.NAMES,
        "v.position_embd": "tower.pos_embed",
        "v.blk.{}.ffn_up": "tower.blocks.{}.mlp.linear_fc1",
        "v.blk.{}.ffn_down": "tower.blocks.{}.mlp.linear_fc2",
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

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        rows, columns, _ = pixels.shape
        shares = self._stretched(rows), self._stretched(columns)
        x = self.v.patch_embd(pixels) + _vit.resampled(self.v.position_embd(), *shares)
        rotate, taps = _vit.rotation(self.angles(rows, columns)), []
        for layer, block in enumerate(self.v.blk):
            x = block(x, rotate)
            if layer in self._tapped:
                taps.append(self.v.deepstack[str(layer)](self.squares(x, pixels).join_heads()))
        x = self.squares(self.v.post_ln(x), pixels).join_heads()
        return functools.reduce(nn.join, taps, self.mm["2"](nn.gelu(self.mm["0"](x))))

    def _stretched(self, count: int) -> _vit.Shares:
        """Bilinear interpolation of the table of positions, from corner to corner."""
        side = self.config.side
        return _native.linear(np.linspace(0, side - 1, count), side)

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored) or ""
        tap = re.match(r"tower\.deepstack_merger_list\.(\d+)", name)
        if tap and int(tap[1]) < len(self._tapped):
            return f"taps.{self._tapped[int(tap[1])]}{name[tap.end() :]}"
        name = name.replace("merger.linear_fc1", "merger.0")
        return name.replace("merger.linear_fc2", "merger.2") or None
