"""EXAONE 4 and 4.5: OLMo 2's blocks. If some layers have a window, only those have RoPE."""

from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn

from . import olmo2

_PATTERN = "attention.sliding_window_pattern"


class Config(nn.DecoderConfig):
    hf_windows = True
    hf_defaults: ClassVar = {"sliding_window": 4096}

    windowed: list[bool] | int = nn.key(_PATTERN, default=4)

    @model_validator(mode="before")
    @classmethod
    def _extend_pattern(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's converter leaves the MTP layer out of the pattern."""
        pattern, drafts = keys.get(_PATTERN), keys.get("nextn_predict_layers")
        if (
            isinstance(pattern, list)
            and drafts == 1
            and len(pattern) + 1 == keys.get("block_count")
        ):
            return keys | {_PATTERN: [*pattern, False]}
        return keys


def attention(c: Config, rope: nn.Rope) -> nn.SelfAttention:
    return nn.SelfAttention(c, rope if c.own_window or not c.window else None, normed=True)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Exaone4ForCausalLM", "Exaone4_5_ForConditionalGeneration")

    def block(self, c: Config) -> olmo2.Block:
        return olmo2.Block(c, attention(c, self.rope_freqs))
