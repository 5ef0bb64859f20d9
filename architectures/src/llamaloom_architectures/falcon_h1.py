"""Falcon-H1: attention and Mamba-2 side by side. Files have its multipliers in their weights."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import mamba2


class Config(mamba2.HybridConfig):
    multipliers: dict[str, Any] = Field({}, exclude=True)
    """For conversion: those of a module's input and of its output."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if hf_config.get("mamba_rms_norm") and hf_config.get("mamba_norm_before_gate", True):
            raise UnsupportedError("mamba_norm_before_gate is not supported.")
        given = super().hf_settings(hf_config)
        inner = hf_config.get("mamba_d_ssm") or hf_config["mamba_expand"] * given["width"]
        states = given["state_groups"] * given["state_size"]
        parts = [inner, inner, states, states, given["steps"]]
        gate, down = hf_config["mlp_multipliers"]
        of = {name.removesuffix("_multiplier"): value for name, value in hf_config.items()}
        multipliers = {
            "token_embd": (1, of["embedding"]),
            **dict.fromkeys(("attn_q", "attn_v"), (of["attention_in"], 1)),
            "attn_k": (of["attention_in"], of["key"]),
            "attn_output": (1, of["attention_out"]),
            "ssm_in": (of["ssm_in"], np.repeat(hf_config["ssm_multipliers"], parts)),
            "ssm_out": (1, of["ssm_out"]),
            "ffn_gate": (1, gate),
            "ffn_down": (1, down),
            "output": (of["lm_head"], 1),
        }
        if hf_config.get("tie_word_embeddings"):  # The output is the multiplied embedding.
            multipliers["output"] = of["embedding"], 1
            multipliers["output_norm"] = 1, of["lm_head"] / of["embedding"]
        return given | {"inner": inner, "multipliers": multipliers}


class Block(nn.Module):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        self.attn_norm, self.attention = c.norm(), nn.SelfAttention(c, rope)
        self.mamba, self.epsilon = mamba2.Mixer(c), c.epsilon
        nn.optional(self.mamba.ssm_norm)
        self.ffn_norm, self.mlp = nn.Weight(c.width), nn.GatedMLP(c)  # Its name has no ".weight".

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        normed = self.attn_norm(x)
        x = x + self.attention(normed, positions) + self.mamba(normed, positions)
        return x + self.mlp(nn.rms_norm(x, self.epsilon) * self.ffn_norm)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("FalconH1ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **mamba2.names("model.layers.{}.mamba."),
        **nn.by_layer(
            "model.layers.{}.",
            **{f"ffn_{one}": f"feed_forward.{one}_proj" for one in ("gate", "up", "down")},
            ffn_norm="pre_ff_layernorm.weight",
        ),
        "output_norm": "model.final_layernorm",
    }

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        *_, module, kind = name.split(".")
        before, after = self.config.multipliers.get(module, (1, 1))
        factor = np.asarray(after * before if kind == "weight" else after, np.float32)
        return (values.T * factor).T
