"""EuroBERT: Llama that looks both ways, with no LM head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    causal: bool = nn.key("attention.causal", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return super().hf_settings(hf_config) | {"causal": False}


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("EuroBertModel", "EuroBertForMaskedLM")

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        del self.output
        self.spare += ("output.",)

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs), nn.GatedMLP(c))

    def finish(self, x: nn.Tensor) -> nn.Encoding:
        return nn.Encoding(self.output_norm(x))

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith("lm_head.") else super().usual_hf_name(stored)
