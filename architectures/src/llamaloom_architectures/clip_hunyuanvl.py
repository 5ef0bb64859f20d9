"""HunyuanOCR: the image in its own shape, as lines of tokens between a first and a last one."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from llamaloom import nn

from . import _native, _vit

_PLACEHOLDER = "<\uff5chy_place\u2581holder\u2581no\u2581{}\uff5c>"
_TOWER = re.compile(r"(model\.)?(vit|vision_tower)\.")


class Config(_native.Config):
    hf_requires: ClassVar = {"hidden_act": ("gelu",), "interpolate_mode": ("bilinear",)}
    hf_defaults: ClassVar = {"hidden_act": "gelu", "rms_norm_eps": 1e-5, "max_image_size": 2048}

    image_size: int = nn.key("image_size", hf="max_image_size", gt=0, le=4096)
    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="rms_norm_eps", ge=0, le=1)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        # Its processor ignores `resample`.
        return super().hf_settings(hf_config) | {"use_gelu": True, "filter": "bicubic"}

    def activation(self) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.gelu


@dataclass(frozen=True)
class Lines(nn.Tile):
    """All of an image's tokens as one row. Each of its lines ends with a newline."""

    line_length: int

    def positions(self, first: int, number: int) -> NDArray[np.intp]:
        """XD-RoPE: the place in the text, the column, the line, and the image's number."""
        places = np.repeat(first + np.arange(self.columns)[:, None], 4, axis=1)
        line, column = np.divmod(np.arange(self.columns - 2), self.line_length)
        places[1:-1, 1], places[1:-1, 2], places[1:-1, 3] = column, line, number
        return places


class Tower(_vit.Tower):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.image_newline = nn.Weight(4 * c.width)
        self.view_seperator: nn.Weight | None = nn.Weight(c.output_width, optional=True)  # Unused.


class Merger(_vit.Group):
    def __init__(self, c: Config) -> None:
        first = _native.Downsample(c.width, 2 * c.width, c.merge)
        super().__init__({"0": first, "2": _native.Downsample(2 * c.width, 4 * c.width, 1)})
        self.pre_norm = nn.RMSNorm(c.width, c.epsilon)
        self.model = _vit.Group({"fc": nn.Linear(4 * c.width, c.output_width)})
        self.image_begin, self.image_end = nn.Weight(c.output_width), nn.Weight(c.output_width)
        self.post_norm = nn.RMSNorm(c.output_width, c.epsilon)


class Model(_native.Encoder):
    config_type = Config
    projector_type = "hunyuanvl"
    start, end = _PLACEHOLDER.format(100), _PLACEHOLDER.format(101)
    placeholders = (start + _PLACEHOLDER.format(102) + end,)
    hf_classes = ("HunYuanVLForConditionalGeneration",)
    # Each has its published name, and then transformers' own.
    hf_names: ClassVar = {
        "v.patch_embd": "embeddings.patch_embedding",
        "v.position_embd": nn.Source("embeddings.position_embedding", lambda rows, _: rows[1:]),
        **nn.by_layer(
            "layers.{}.",
            ours="v.blk.{}.",
            ln1=("input_layernorm", "layer_norm1"),
            attn_q="self_attn.q_proj",
            attn_k="self_attn.k_proj",
            attn_v="self_attn.v_proj",
            attn_out="self_attn.o_proj",
            ln2=("post_attention_layernorm", "layer_norm2"),
            ffn_up=("mlp.dense_h_to_4h", "mlp.fc1"),
            ffn_down=("mlp.dense_4h_to_h", "mlp.fc2"),
        ),
        **nn.by_layer(
            "perceive.",
            ours="",
            v__image_newline="image_newline",
            v__view_seperator="image_sep",
            mm__pre_norm="before_rms",
            mm__model__fc="mlp",
            mm__image_begin="image_begin",
            mm__image_end="image_end",
            mm__post_norm="after_rms",
        ),
        "mm.{}": "perceive.proj.{}",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v, self.mm = Tower(c), Merger(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        v, mm, side, grid = self.v, self.mm, self.config.side, pixels.shape[:2]
        shares = (_native.linear(_native.centres(count, side), side) for count in grid)
        x = v.patch_embd(pixels) + _vit.resampled(v.position_embd(), *shares)
        for block in v.blk:
            x = block(x)
        x = mm["2"](nn.gelu(mm["0"](self.squares(mm.pre_norm(x), pixels)))[:, None])
        tokens = np.arange(x.shape[0]).reshape(grid[0] // self.config.merge, -1)
        lines = np.pad(tokens, [(0, 0), (0, 1)], constant_values=tokens.size)
        x = mm.model["fc"](nn.take(nn.stack(x, nn.table(v.image_newline)), lines.ravel()))
        return mm.post_norm(nn.stack(nn.stack(nn.table(mm.image_begin), x), nn.table(mm.image_end)))

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return [self.start, _lines(self.fit(width, height)), self.end]

    @property
    def most_tokens(self) -> int:
        """At worst, each token is a line."""
        return 2 * super().most_tokens + 2

    def largest_tile(self) -> tuple[nn.Tile, tuple[int, int]]:
        grid, merge = self.fit(1 << 15, 1 << 15), self.config.merge
        return _lines(grid), (grid.rows * merge, grid.columns * merge)

    def usual_hf_name(self, stored: str) -> str | None:
        if not (tower := _TOWER.match(stored)):
            return None
        name = stored[tower.end() :].replace("patch_merger.", "perceive.")
        return name.replace(".proj_conv.", ".proj.0.").replace(".proj_out.", ".proj.2.")


def _lines(grid: nn.Tile) -> Lines:
    return Lines(1, grid.rows * (grid.columns + 1) + 2, grid.columns + 1)
