"""MiniCPM 1 to 4: Granite's multipliers, which follow from the model's size, and LongRoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import model_validator

from llamaloom import nn

from . import granite, phi3

_EMBEDDING_SCALE, _DEPTH_SCALE, _BASE_WIDTH = 12.0, 1.4, 256


class Config(granite.Config):
    hf_requires: ClassVar = {**granite.Config.hf_requires, "sparse_config": ()}
    hf_ropes = ("default", "linear", "longrope")

    rope_scaling: Literal["none", "linear", "yarn", "longrope"] = nn.key(  # type: ignore[assignment]
        "rope.scaling.type", default="linear"
    )

    @model_validator(mode="after")
    def _fill_in_multipliers(self) -> "Config":
        """Older files have none, and nor do those of MiniCPM3."""
        self.embedding_scale = self.embedding_scale or _EMBEDDING_SCALE
        self.residual_scale = self.residual_scale or _DEPTH_SCALE / self.layers**0.5
        self.logit_divisor = self.logit_divisor or self.width / _BASE_WIDTH
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        if long := phi3.long_rope_settings(hf_config):
            given |= long | {"rope_scaling": "longrope"}  # Only then llama.cpp reads the factors.
        return given | {
            "embedding_scale": hf_config["scale_emb"],
            "residual_scale": hf_config["scale_depth"] / given["layers"] ** 0.5,
            "logit_divisor": given["width"] / hf_config["dim_model_base"],
        }


class Model(granite.Model):
    config_type = Config
    hf_classes = ("MiniCPMForCausalLM",)

    def begin(self, c: Config) -> None:
        self.rope_freqs = nn.LongRope(c)
        self.rope_freqs.interleaved = self.interleaved
