"""MiniMax-Text-01 and M1: lightning attention in most layers, and normalized residuals."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_BRANCHES = {"full_attn": "full_attention", "linear_attn": "linear_attention", "mlp": "mlp"}


class Config(nn.MixtureConfig):
    hf_windows = True
    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "postnorm": (True,)}

    rope_size: int = nn.key("rope.dimension_count", hf="rotary_dim", default=0, ge=0)
    residual_scale: float = nn.key("residual_scale")
    interval: int = nn.key("full_attention_interval", default=8, gt=0)
    recurrent: list[bool] = nn.key("attention.recurrent_layers", default=[])

    @model_validator(mode="after")
    def _check_kinds(self) -> "Config":
        if len(self.recurrent) not in (0, self.layers):
            raise ValueError(f"the kinds of layer do not add up to {self.layers}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        alphas, betas = (
            {
                hf_config.get(f"{new}_{one}_factor", hf_config.get(f"layernorm_{old}_{one}", 1))
                for new, old in _BRANCHES.items()
            }
            for one in ("alpha", "beta")
        )
        if len(alphas) > 1 or betas != {1}:
            raise UnsupportedError("Alpha factors must be equal, and beta factors 1.")
        kinds = hf_config.get("layer_types") or hf_config["attn_type_list"]
        recurrent = [kind in (0, "linear_attention") for kind in kinds]
        return super().hf_settings(hf_config) | {
            "residual_scale": alphas.pop(),
            "recurrent": recurrent,
        }


class Lightning(nn.Module):
    """Linear attention with a fixed decay for each head, which is a scan whose steps are 1."""

    flat = True

    def __init__(self, c: Config) -> None:
        self.size, inner = c.head_size, c.heads * c.head_size
        self.attn_qkv, self.attn_gate = nn.Linear(c.width, 3 * inner), nn.Linear(c.width, inner)
        self.scan = nn.Scan(c.heads, self.size, self.size)
        self.attn_norm_2, self.attn_output = c.norm(inner), nn.Linear(inner, c.width)
        slopes = 2 ** (-8 * np.arange(1, c.heads + 1) / c.heads)
        self.rates = -slopes[:, None] * (1 - c.layer / (c.layers - 1 + 1e-5) + 1e-5)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        qkv, gate = nn.project(x, self.attn_qkv, self.attn_gate)
        q, k, v = nn.silu(qkv).split_heads(3 * self.size).split(self.size, self.size, self.size)
        step = nn.ggml("fill", q[..., 0], math.log(math.e - 1))  # Its softplus is 1.
        y = self.scan(v, step, k, q, rates=nn.constant(self.rates))
        return self.attn_output(self.attn_norm_2(y.join_heads()) * nn.sigmoid(gate))


class Block(nn.Block):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        recurrent = c.recurrent[c.layer] if c.recurrent else (c.layer + 1) % c.interval
        super().__init__(c, Lightning(c) if recurrent else nn.SelfAttention(c, rope), nn.Mixture(c))
        self.ffn_norm, self.alpha = c.norm(), c.residual_scale

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        x = self.attn_norm(x)
        x = self.ffn_norm(x * self.alpha + self.mixer(x, positions))
        return self.mlp(x) + x * self.alpha


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("MiniMaxForCausalLM", "MiniMaxText01ForCausalLM", "MiniMaxM1ForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.block_sparse_moe.",
            ffn_gate_inp="gate",
            ffn_gate_exps__weight="experts.{expert}.w1.weight",
            ffn_down_exps__weight="experts.{expert}.w2.weight",
            ffn_up_exps__weight="experts.{expert}.w3.weight",
        ),
        **nn.by_layer(
            "model.layers.{}.self_attn.",
            attn_gate="output_gate",
            attn_norm_2="norm",
            attn_output=("o_proj", "out_proj"),
        ),
    }

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs)

    def usual_hf_name(self, stored: str) -> str | None:
        """transformers saves the tables of decays."""
        return None if stored.endswith(("_decay", ".slope_rate")) else super().usual_hf_name(stored)
