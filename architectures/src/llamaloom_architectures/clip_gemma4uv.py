"""Gemma 4 Unified: no transformer. Each large patch is projected straight to a token."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field, model_validator

from llamaloom import nn

from . import _gemma4_images, _vit

_EPSILON = 1e-5
_ZEROS = "block_count", "feed_forward_length", "attention.head_count"
"""The keys of a transformer, which llama.cpp needs all the same."""


class Config(_gemma4_images.Config):
    harmless_keys = _ZEROS

    width: int = nn.key("embedding_length", hf="mm_embed_dim", gt=0, le=1 << 24)
    layers: int = Field(1, exclude=True)

    @model_validator(mode="after")
    def _merge_patches(self) -> "Config":
        self.patch_size, self.merge = self.patch_size * self.merge, 1
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        whole = {"use_bidirectional_attention": "vision"} | hf_config["whole"]
        return super().hf_settings({**hf_config, "whole": whole})


class Embedder(nn.Module):
    def __init__(self, c: Config) -> None:
        values = 3 * c.patch_size**2
        widths = {"1": values, "2": c.width, "3": c.width}
        self.patch_norm = _vit.Group({n: nn.LayerNorm(w, _EPSILON) for n, w in widths.items()})
        self.patch_embd = nn.Linear(values, c.width)
        self.position_embd = _gemma4_images.Positions(c)

    def __call__(self, pixels: nn.Tensor) -> nn.Tensor:
        (rows, columns, values), norms = pixels.shape, self.patch_norm
        x = self.patch_embd(norms["1"](nn.view(pixels, (rows * columns, values))))
        return norms["3"](norms["2"](x) + self.position_embd(pixels))


class Model(_gemma4_images.Encoder):
    config_type = Config
    projector_type = "gemma4uv"
    hf_classes = ("Gemma4UnifiedForConditionalGeneration",)
    hf_names: ClassVar = {
        "v.patch_norm.{}": "patch_ln{}",
        "v.patch_embd": "patch_dense",
        "v.position_embd.weight": nn.Source("pos_embedding", lambda x, _: x.swapaxes(0, 1)),
        "mm.input_projection": "embedding_projection",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.v = Embedder(c)

    def embed(self, pixels: nn.Tensor) -> nn.Tensor:
        return self.project(self.v(pixels))

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace("pos_norm", "patch_ln3"))

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        takes_pixels = name.startswith(("v.patch_norm.1.", "v.patch_embd.weight"))
        return _vit.by_colour(values, self.config).reshape(values.shape) if takes_pixels else values

    def prepare_conversion(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        return {f"clip.vision.{key}": 0 for key in _ZEROS}
