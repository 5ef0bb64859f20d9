"""HunyuanOCR's language model: the dense Hunyuan with XD-RoPE, an M-RoPE of four axes."""

from collections.abc import Mapping
from typing import Any

from llamaloom import nn

from . import _mrope, hunyuan_dense


class Config(hunyuan_dense.Config):
    rope_sections: list[_mrope.Pairs] = nn.key("rope.dimension_sections", default=[], max_length=4)
    alpha: float = nn.key("rope.scaling.alpha", default=0.0, ge=0, le=1e9)
    """NTK scaling. llama.cpp's files have it here, and ours within the base."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        rope = nn.hf_rope(hf_config)
        if rope["rope_type"] == "xdrope":
            rope["rope_type"] = "dynamic"
        sections = rope.get("mrope_section") or rope.get("xdrope_section") or []
        # With three axes, the first is missing.
        own = {"rope_sections": [0] * (4 - len(sections)) + sections}
        return super().hf_settings({**hf_config, "rope_scaling": rope}) | own


class Model(hunyuan_dense.Model):
    config_type = Config
    hf_classes = ("HunYuanVLForConditionalGeneration",)

    def begin(self, c: Config) -> None:
        self.rope_freqs = nn.Rope(c).in_sections(c.rope_sections)
        if c.alpha:
            self.rope_freqs.base *= c.alpha ** (c.head_size / (c.head_size - 2))

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith(("vit.", "model.vit.")) else super().usual_hf_name(stored)
