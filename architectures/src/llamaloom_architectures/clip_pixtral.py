"""Pixtral and Mistral Small 3: the image in its own shape, with a token between its rows."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _vit

if TYPE_CHECKING:
    from PIL.Image import Image

_ROPE_BASE, _EPSILON = 10000.0, 1e-5
_EMBEDDINGS = "embed_tokens.weight"


class Config(_vit.Config):
    hf_defaults: ClassVar = {
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "patch_size": 16,
        "num_attention_heads": 16, "image_size": 1024, "hidden_act": "gelu",
        "layer_norm_eps": _EPSILON,
    }  # fmt: skip
    hf_requires: ClassVar = {"model_type": ("pixtral",), "hidden_act": ("silu", "gelu")}
    gated = True

    merge: int = nn.key("spatial_merge_size", default=1, gt=0, le=8)
    longest: int = nn.key("preproc_image_size", default=0, ge=0, le=4096)
    """What an image's longer side is reduced to. 0 is `image_size`."""
    merger_epsilon: float = nn.key("projector.norm_epsilon", default=_EPSILON, ge=0, le=1)
    """The language model's. llama.cpp has no such key."""
    break_token: int = nn.key("break_token", default=0, ge=0, exclude=True)

    @model_validator(mode="after")
    def _check_sizes(self) -> "Config":
        if self.width % (4 * self.heads):
            raise ValueError(f"{self.heads} heads of a width of {self.width} cannot rotate")
        self.longest = self.longest or self.image_size
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        whole, merges = hf_config["whole"], hf_config["whole"]["model_type"] == "mistral3"
        usual: dict[str, Any] = {"vision_feature_layer": -1, "projector_hidden_act": "gelu"}
        if not merges:
            whole = {"vision_feature_layer": -2} | whole
            usual["vision_feature_select_strategy"] = "full"
        _vit.require_settings(whole, usual)
        _vit.require_settings(nn.hf_rope(hf_config), {"rope_theta": _ROPE_BASE})
        size = hf_config["processor"].get("size", {"longest_edge": hf_config["image_size"]})
        return super().hf_settings(hf_config) | {
            "use_gelu": hf_config["hidden_act"] == "gelu",
            "merge": whole.get("spatial_merge_size", 2) if merges else 1,
            "merger_epsilon": whole.get("rms_norm_eps", _EPSILON),
            "longest": size["longest_edge"],
            "break_token": hf_config["token_id"]("[IMG_BREAK]"),
        }

    def norm(self, width: int = 0) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.width, self.epsilon)

    def activation(self) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.gelu if self.use_gelu else super().activation()


class Break(nn.Module):
    """The language model's embedding of `[IMG_BREAK]`."""

    def __init__(self, c: Config) -> None:
        self.img_break = nn.Weight(c.output_width)


class Projector(_vit.Group):
    def __init__(self, c: Config) -> None:
        width = c.output_width
        super().__init__({"1": nn.Linear(c.width, width), "2": nn.Linear(width, width)})
        self.input_norm = nn.optional(nn.RMSNorm(c.width, c.merger_epsilon))
        self.patch_merger = nn.Linear(c.width * c.merge**2, c.width)
        self.patch_merger.optional = c.merge == 1


class Tower(nn.Module):
    def __init__(self, c: Config) -> None:
        self.patch_embd, self.pre_ln = nn.PatchEmbedding(c.patch_size, c.width), c.norm()
        self.blk = [_vit.Block(c, stacked=False) for _ in range(c.layers)]
        self.token_embd = Break(c)
        self._speeds = _ROPE_BASE ** -np.linspace(0, 1, c.width // c.heads // 2, endpoint=False)

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        # A row takes the even speeds, and a column the odd ones. Pairs are neighbours.
        rows, columns = np.indices(pixels.shape[:2]).reshape(2, -1, 1)
        angles = np.hstack([rows * self._speeds[::2], columns * self._speeds[1::2]])
        x, rotate = self.pre_ln(self.patch_embd(pixels)), _vit.rotation(angles[..., None])
        for block in self.blk:
            x = block(x, rotate)
        return x


class Model(_vit.Encoder):
    config_type = Config
    projector_type = "pixtral"
    placeholders = ("[IMG]",)
    hf_classes = ("LlavaForConditionalGeneration", "Mistral3ForConditionalGeneration")
    hf_text_defaults: ClassVar = {"model_type": "mistral", "num_attention_heads": 32}
    hf_processor_defaults: ClassVar = {
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    }
    hf_names: ClassVar = {
        "v.patch_embd": "tower.patch_conv",
        "v.pre_ln": "tower.ln_pre",
        **nn.by_layer(
            "tower.transformer.layers.{}.",
            ours="v.blk.{}.",
            ln1="attention_norm",
            attn_q="attention.q_proj",
            attn_k="attention.k_proj",
            attn_v="attention.v_proj",
            attn_out="attention.o_proj",
            ln2="ffn_norm",
            ffn_gate="feed_forward.gate_proj",
            ffn_up="feed_forward.up_proj",
            ffn_down="feed_forward.down_proj",
        ),
        "v.token_embd.img_break": nn.Source(_EMBEDDINGS, lambda rows, c: rows[c.break_token]),
        "mm.input_norm": "projector.norm",
        "mm.patch_merger": "projector.patch_merger.merging_layer",
        "mm.{}": "projector.linear_{}",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v, self.mm = Tower(c), Projector(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        x, mm = self.v(pixels), self.mm
        x = mm.input_norm(x) if mm.input_norm else x
        x = mm.patch_merger(self.squares(x, pixels).mT.join_heads()) if mm.patch_merger else x
        x = mm["2"](nn.gelu(mm["1"](x)))
        grid = np.arange(x.shape[0]).reshape(pixels.shape[0] // self.config.merge, -1)
        order = np.pad(grid, ((0, 0), (0, 1)), constant_values=grid.size).ravel()[:-1]
        return nn.take(nn.stack(x, nn.table(self.v.token_embd.img_break)), order)

    @property
    def most_tokens(self) -> int:
        return self.largest_tile()[0].columns

    def largest_tile(self) -> tuple[nn.Tile, tuple[int, int]]:
        rows, columns = self._grid(self.config.longest, self.config.longest)
        return _tile(rows, columns), (rows * self.config.merge, columns * self.config.merge)

    def limit_tokens(self, least: int, most: int) -> None:
        if least:
            raise UnsupportedError("Pixtral enlarges no image. Leave out --image-min-tokens.")
        side = (math.isqrt(4 * most + 5) - 1) // 2  # side * (side + 1) - 1 <= most
        c = self.config
        c.longest = min(c.longest, side * c.patch_size * c.merge)

    def lay_out(self, width: int, height: int) -> list[str | nn.Tile]:
        return [_tile(*self._grid(width, height)), "[IMG_END]"]

    def cut(self, image: "Image") -> "list[Image]":
        (rows, columns), unit = self._grid(*image.size), self.config.patch_size * self.config.merge
        return [self.resize(image, columns * unit, rows * unit)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        c = self.config
        shrink, unit = max(1, max(width, height) / c.longest), c.patch_size * c.merge
        rows, columns = (max(1, math.ceil(int(side / shrink) / unit)) for side in (height, width))
        return rows, columns

    def usual_hf_name(self, stored: str) -> str | None:
        return _EMBEDDINGS if stored.endswith(_EMBEDDINGS) else super().usual_hf_name(stored)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        turns, size = (
            ".attn_q." in name or ".attn_k." in name,
            self.config.width // self.config.heads,
        )
        return nn.interleave_halves(values, size) if turns else values


def _tile(rows: int, columns: int) -> nn.Tile:
    """The tokens of a grid in a row, with `[IMG_BREAK]` between those of its rows."""
    return nn.Tile(1, rows * (columns + 1) - 1)
