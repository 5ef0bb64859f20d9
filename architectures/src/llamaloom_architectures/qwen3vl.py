"""Qwen3-VL's language model: Qwen3, with a RoPE for the three axes of an image."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    rope_sections: list[int] = nn.key("rope.dimension_sections", default=[24, 20, 20, 0])
    deep_layers: int = nn.key("n_deepstack_layers", default=0)
    """For llama.cpp. Here the image encoder says how many layers it has embeddings for."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        sections = nn.hf_rope(hf_config).get("mrope_section", [24, 20, 20])
        deep = (hf_config.get("vision_config") or {}).get("deepstack_visual_indexes", ())
        own = {"rope_sections": [*sections, 0][:4], "deep_layers": len(deep)}
        return super().hf_settings(hf_config) | own


class Model(nn.Decoder):
    config_type = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration",)

    def begin(self, c: Config) -> None:
        self.rope_freqs = nn.Rope(c).take_turns(c.rope_sections)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.feed_forward(c))
