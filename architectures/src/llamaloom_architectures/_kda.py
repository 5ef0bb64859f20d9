"""Kimi Delta Attention (KDA), for the families that alternate it with latent attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import deepseek2

_SYNONYMS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


class Config(deepseek2.Config):
    """A layer with no `kv_heads` is KDA. A checkpoint must give `layer_types`."""

    hf_requires: ClassVar = {
        **deepseek2.Config.hf_requires,
        **dict.fromkeys(("moe_router_activation_func", "score_function"), ("sigmoid",)),
    }

    taps: int = nn.key(
        "ssm.conv_kernel", hf=("linear_conv_kernel_dim", "short_conv_kernel_size"), gt=1, le=256
    )
    delta_size: int = nn.key("kda.head_dim", hf="linear_head_dim", gt=0, le=4096)

    @model_validator(mode="after")
    def _correct_value_size(self) -> "Config":
        self.value_size = self.rank  # llama.cpp's converter writes `head_dim`, which is unused.
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        usual = {new: hf_config[old] for old, new in _SYNONYMS.items() if old in hf_config}
        given = super().hf_settings({**hf_config, **usual, "topk_method": "noaux_tc"})
        if hf_config.get("linear_num_heads", given["heads"]) != given["heads"]:
            raise UnsupportedError("KDA and attention must have the same number of heads.")
        heads = [int(kind != "linear_attention") for kind in hf_config["layer_types"]]
        return given | {"kv_heads": heads, "gating": 2}


class Delta(nn.Module):
    """The decay and the gate each come from two projections, or without `low_rank` from one."""

    flat = True

    def __init__(self, c: Config, *, low_rank: bool = True) -> None:
        self.size, inner = c.delta_size, c.heads * c.delta_size
        self.attn_q, self.attn_k, self.attn_v = (nn.Linear(c.width, inner) for _ in "qkv")
        self.attn_qkv = nn.Stacked(self.attn_q, self.attn_k, self.attn_v)
        self.ssm_conv1d_q, self.ssm_conv1d_k, self.ssm_conv1d_v = (
            nn.Convolution(inner, c.taps, activation=nn.silu, squeezed=False) for _ in "qkv"
        )
        rank = self.size if low_rank else inner
        self.ssm_f_a, self.ssm_g_a = nn.Linear(c.width, rank), nn.Linear(c.width, rank)
        self.ssm_f_b, self.ssm_g_b = (nn.Linear(rank, inner) if low_rank else None for _ in "fg")
        self.ssm_beta, self.ssm_dt = nn.Linear(c.width, c.heads), nn.Bias(inner)
        self.ssm_a = nn.Weight(c.heads, 1, exact=True)
        self.delta = nn.DeltaRule(c.heads, c.heads, self.size)
        self.ssm_norm, self.attn_output = c.norm(self.size), nn.Linear(inner, c.width)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        q, k, v, step, gate, beta = nn.project(
            x, self.attn_q, self.attn_k, self.attn_v, self.ssm_f_a, self.ssm_g_a, self.ssm_beta
        )
        if self.ssm_f_b and self.ssm_g_b:
            step, gate = self.ssm_f_b(step), self.ssm_g_b(gate)
        parts = self.ssm_conv1d_q(q), self.ssm_conv1d_k(k), self.ssm_conv1d_v(v), self.ssm_dt(step)
        q, k, v, step = (part.split_heads(self.size) for part in parts)
        q, k = nn.unit_length(q, 1e-6), nn.unit_length(k, 1e-6)
        mixed = self.ssm_norm(self.delta(q, k, v, decay=self.decay(step), rate=nn.sigmoid(beta)))
        return self.attn_output(mixed.join_heads() * nn.sigmoid(gate))

    def decay(self, step: nn.Tensor) -> nn.Tensor:
        """The logarithm of the share that each column of the state keeps."""
        return nn.softplus(step) * self.ssm_a


NAMES: nn.Names = {
    **deepseek2.Model.hf_names,
    **nn.by_layer(
        "model.layers.{}.self_attn.",
        **{f"ssm_conv1d_{one}": f"{one}_conv1d" for one in "qkv"},
        **{f"ssm_{one}": f"{one}_proj" for one in ("f_a", "f_b", "g_a", "g_b")},
        ssm_beta="b_proj",
        ssm_dt__bias="dt_bias",
        ssm_a=nn.Source("A_log", lambda values, _: -np.exp(values)),
        ssm_norm="o_norm",
    ),
}
