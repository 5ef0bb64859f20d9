"""GLM-4V, and GLM-OCR, which has QK-norm in place of the learned positions and the first norm."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn

from . import _native, _vit

_FRAMES = 2


class Config(_native.Config):
    gated = head_norms = True
    hf_requires: ClassVar = {**_native.Config.hf_requires, "hidden_act": ("silu",)}
    hf_defaults: ClassVar = {"hidden_act": "silu", "rms_norm_eps": 1e-5, "image_size": 336}

    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="rms_norm_eps", ge=0, le=1)
    least_pixels: int = nn.key("image_min_pixels", default=8 * 28**2, gt=0)
    merger_width: int = nn.key("merger_width", default=1, gt=0, exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        output, inner = hf_config["out_hidden_size"], hf_config["intermediate_size"]
        ocr = "GlmOcrForConditionalGeneration" in hf_config["whole"]["architectures"]
        block, merger = (inner, 3 * output) if ocr else (output, inner)
        # The processor's limits count an image once for each frame.
        limits = {name: settings[name] // _FRAMES for name in ("least_pixels", "most_pixels")}
        return settings | limits | {"hidden_width": block, "merger_width": merger}

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return super().shape_settings(shapes) | {
            "merger_width": shapes.get("mm.up.weight", (1,))[0]
        }

    def norm(self, width: int = 0) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.width, self.epsilon)


class Tower(nn.Module):
    def __init__(self, c: Config) -> None:
        self.patch_embd = nn.PatchEmbedding(c.patch_size, c.width, frames=_FRAMES)
        self.norm_embd = nn.optional(c.norm())
        self.position_embd = nn.optional(_vit.Positions(c.side**2, c.width))
        self.blk = [_vit.Block(c, stacked=True) for _ in range(c.layers)]
        self.post_ln = c.norm()


class Merger(nn.Module):
    def __init__(self, c: Config) -> None:
        width, inner = c.output_width, c.merger_width
        self.patch_merger = _native.Downsample(c.width, width, c.merge)
        self.model = _vit.Group({"fc": nn.Linear(width, width)})
        self.post_norm = nn.LayerNorm(width, 1e-5)
        self.gate, self.up = nn.Linear(width, inner), nn.Linear(width, inner)
        self.down = nn.Linear(inner, width)

    def __call__(self, squares: nn.Tensor) -> nn.Tensor:
        x = nn.gelu(self.post_norm(self.model["fc"](self.patch_merger(squares))))
        return nn.gated_mlp(x, self.gate, self.up, self.down)


class Model(_native.Encoder):
    config_type = Config
    projector_type = "glm4v"
    start, end = "<|begin_of_image|>", "<|end_of_image|>"
    placeholders = (f"{start}<|image|>{end}",)
    hf_classes = tuple(f"{n}ForConditionalGeneration" for n in ("Glm4v", "Glm4vMoe", "GlmOcr"))
    hf_names: ClassVar = {
        **_native.NAMES,
        "v.norm_embd": "tower.post_conv_layernorm",
        "v.position_embd": "tower.embeddings.position_embedding",
        "v.post_ln": "tower.post_layernorm",
        "mm.patch_merger": "tower.downsample",
        **nn.by_layer(
            "tower.merger.",
            ours="mm.",
            model__fc="proj",
            post_norm="post_projection_norm",
            gate="gate_proj",
            up="up_proj",
            down="down_proj",
        ),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v, self.mm = Tower(c), Merger(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        v, grid = self.v, pixels.shape[:2]
        x = v.patch_embd(pixels)
        x = v.norm_embd(x) if v.norm_embd else x
        if v.position_embd:
            shares = (_cubic(count, self.config.side) for count in grid)
            x = x + _vit.resampled(v.position_embd(), *shares)
        rotate = _vit.rotation(self.angles(*grid))
        for block in v.blk:
            x = block(x, rotate)
        return self.mm(self.squares(v.post_ln(x), pixels))

    def fit(self, width: int, height: int) -> nn.Tile:
        growth = max(self.unit / min(width, height), 1)
        return super().fit(int(width * growth), int(height * growth))


def _cubic(count: int, side: int) -> _vit.Shares:
    """Keys' cubic interpolation with a = -0.75, with the border repeated."""
    places = _native.centres(count, side)[:, None]
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    d = abs(places - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    shares = np.zeros((count, side))
    np.add.at(shares, (np.arange(count)[:, None], taps.clip(0, side - 1)), weights)
    return shares
