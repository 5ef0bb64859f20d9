"""SmolLM3: Llama with no RoPE in every fourth layer."""

from collections.abc import Mapping
from typing import Any

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_PERIOD = 4


class Config(nn.DecoderConfig):
    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if any(
            rotates != (n % _PERIOD > 0)
            for n, rotates in enumerate(hf_config.get("no_rope_layers") or (), 1)
        ):
            raise UnsupportedError("Other no_rope_layers than every fourth are not supported.")
        return super().hf_settings(hf_config)


class Model(nn.Decoder):
    config_type = Config
    interleaved = True
    hf_classes = ("SmolLM3ForCausalLM",)

    def block(self, c: Config) -> nn.Block:
        rope = self.rope_freqs if (c.layer + 1) % _PERIOD else None
        return nn.Block(c, nn.SelfAttention(c, rope), nn.GatedMLP(c))
