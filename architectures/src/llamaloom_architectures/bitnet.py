"""BitNet b1.58: ternary weights, and one more norm before each output projection."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from llamaloom import nn

_2B4T = 30, 2560
"""The layers and width of the model that squares a ReLU. llama.cpp's converter does not say so."""


class Config(nn.DecoderConfig):
    hf_requires: ClassVar = {}

    activation: Literal["silu", "relu2", ""] = nn.key(
        "hidden_activation", hf="hidden_act", default=""
    )
    rounds: bool = Field(False, exclude=True)
    """Whether the checkpoint has full weights, which its own code makes ternary as it runs."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        rounds = "BitnetForCausalLM" in hf_config["architectures"]
        return super().hf_settings(hf_config) | {"rounds": rounds}


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope)
        self.attn_sub_norm = c.norm(self.attn_output.inputs)

    def mix(self, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return self.attn_sub_norm(super().mix(q, k, v, positions))


class MLP(nn.GatedMLP):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.ffn_sub_norm = c.norm(c.hidden_width)
        self._squares = c.activation == "relu2" if c.activation else (c.layers, c.width) == _2B4T

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        gate, up = nn.project(x, self.ffn_gate, self.ffn_up)
        hidden = nn.relu_squared(gate) * up if self._squares else nn.gated(gate, up)
        return self.ffn_down(self.ffn_sub_norm(hidden))


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("BitNetForCausalLM", "BitnetForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_sub_norm=("self_attn.attn_sub_norm", "self_attn.inner_attn_ln"),
            ffn_sub_norm=("mlp.ffn_sub_norm", "mlp.ffn_layernorm"),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, Attention(c, self.rope_freqs), MLP(c))

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        if not (self.config.rounds and name.startswith("blk.") and values.ndim == 2):
            return values
        scale = np.abs(values).mean().clip(min=1e-5)
        ternary: nn.Values = (values / scale).round().clip(-1, 1) * scale
        return ternary
