"""The M-RoPE of Qwen2-VL and its kin: a run of pairs for each of time, row and column."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field, model_validator

from llamaloom import nn

Pairs = Annotated[int, Field(ge=0, le=4096)]


class Config(nn.DecoderConfig):
    hf_ropes = (*nn.DecoderConfig.hf_ropes, "mrope")  # An older name of the default.
    hf_sections: ClassVar[tuple[int, int, int]] = 16, 24, 24
    """What transformers takes if a vision model's config.json has no `mrope_section`."""

    rope_sections: list[Pairs] = nn.key("rope.dimension_sections", default=[], max_length=4)

    @model_validator(mode="after")
    def _check_sections(self) -> "Config":
        if any(self.rope_sections[3:]):
            raise ValueError("a fourth section in rope.dimension_sections is not supported")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        if "vision_config" not in hf_config:
            return settings
        sections = nn.hf_rope(hf_config).get("mrope_section", cls.hf_sections)
        return settings | {"rope_sections": [*sections, 0][:4], "rope_size": 2 * sum(sections)}

    def rope(self, *, interleaved: bool = False) -> nn.Rope:
        """M-RoPE, which always pairs halves, or plain RoPE if the file has no sections."""
        if len(self.rope_sections) > 1 and min(self.rope_sections[:2]) > 0:
            return nn.Rope(self).in_sections(self.rope_sections)
        return nn.Rope(self, interleaved=interleaved)
