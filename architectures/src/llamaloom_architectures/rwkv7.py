"""RWKV-7 (Goose): a delta rule whose decay and learning rate are vectors."""

import math
import re
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn

from . import _rwkv

_MIXED = "rwkvag"
"""What a token is mixed with the previous one for, in the order of `time_mix_lerp_fused`."""


class Config(_rwkv.Config):
    hf_requires: ClassVar = {"hidden_act": ("sqrelu",), "attn": ()}

    w_rank: int = nn.key("attention.decay_lora_rank", hf="decay_low_rank_dim", gt=0)
    a_rank: int = nn.key("attention.iclr_lora_rank", hf="a_low_rank_dim", gt=0)
    v_rank: int = nn.key("attention.value_residual_mix_lora_rank", hf="v_low_rank_dim", gt=0)
    g_rank: int = nn.key("attention.gate_lora_rank", hf="gate_low_rank_dim", gt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return {"hidden_width": 4 * hf_config["hidden_size"]} | super().hf_settings(hf_config)


class TimeMix(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        def low_rank(rank: int) -> tuple[nn.Linear, nn.Linear]:
            return nn.Linear(c.width, rank), nn.Linear(rank, c.width)

        self._config, self.time_mix_lerp_fused = c, nn.Scale(len(_MIXED), 1, 1, c.width)
        self.time_mix_receptance, self.time_mix_key, self.time_mix_value, self.time_mix_output = (
            nn.Linear(c.width, c.width) for _ in range(4)
        )
        self.time_mix_w1, self.time_mix_w2 = low_rank(c.w_rank)
        self.time_mix_a1, self.time_mix_a2 = low_rank(c.a_rank)
        self.time_mix_v1, self.time_mix_v2 = low_rank(c.v_rank if c.layer else c.a_rank)
        self.time_mix_g1, self.time_mix_g2 = low_rank(c.g_rank)
        self.time_mix_w0, self.time_mix_a0, self.time_mix_v0 = (nn.Scale(c.width) for _ in "wav")
        self.time_mix_k_k, self.time_mix_k_a, self.time_mix_r_k = (nn.Scale(c.width) for _ in "kar")
        self.wkv, self.time_mix_ln = _rwkv.WKV(c, "rwkv_wkv7"), _rwkv.GroupNorm(c)

    def __call__(self, x: nn.Tensor, change: nn.Tensor, values: list[nn.Tensor]) -> nn.Tensor:
        """The first layer puts its values into `values`, and the others mix them into theirs."""
        size, shares = self._config.head_size, self.time_mix_lerp_fused.weight
        xr, xw, xk, xv, xa, xg = (x + change * shares[n, 0, 0] for n in range(len(_MIXED)))
        r, k, v = self.time_mix_receptance(xr), self.time_mix_key(xk), self.time_mix_value(xv)
        w = nn.sigmoid(self.time_mix_w2(nn.tanh(self.time_mix_w1(xw))) + self.time_mix_w0.weight)
        a = nn.sigmoid(self.time_mix_a2(self.time_mix_a1(xa)) + self.time_mix_a0.weight)
        if values:
            share = nn.sigmoid(self.time_mix_v2(self.time_mix_v1(xv)) + self.time_mix_v0.weight)
            v = v + (values[0] - v) * share
        else:
            values.append(v)
        removed = nn.unit_length(self.time_mix_k_k(k).split_heads(size), 1e-24).join_heads()
        k = k + self.time_mix_k_a(k) * (a - 1)
        y = self.time_mix_ln(self.wkv(r, nn.exp(w * -math.exp(-0.5)), k, v, -removed, removed * a))
        bonus = nn.sum(self.time_mix_r_k(r * k).split_heads(size), keepdims=True)
        y = y + (v.split_heads(size) * bonus).join_heads()
        return self.time_mix_output(y * self.time_mix_g2(nn.sigmoid(self.time_mix_g1(xg))))

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, nn.Values]:
        """llama.cpp requires the first layer's unused weights."""
        unused = (one for one in self.weights() if re.fullmatch(r"time_mix_v\d\.weight", one[0]))
        return {n: np.zeros(w.shape, np.float32) for n, w in unused if not self._config.layer}


class Model(_rwkv.Model):
    config_type = Config
    hf_classes = ("RWKV7ForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "model.embeddings",
        "token_embd_norm": "model.layers.0.pre_norm",
        **nn.by_layer(
            "model.layers.{}.attn.",
            **{f"time_mix_{one}0__weight": f"{one}_lora.lora.2.bias" for one in "wav"},
            **{f"time_mix_{one}1__weight": f"{one}_lora.lora.0.weight" for one in "wavg"},
            **{f"time_mix_{one}2__weight": f"{one}_lora.lora.2.weight" for one in "wavg"},
            **{f"time_mix_{n}": f"{n[0]}_proj" for n in ("receptance", "key", "value", "output")},
            time_mix_lerp_fused__weight=("x_{expert}", "x_x"),
            time_mix_k_k__weight="k_k",
            time_mix_k_a__weight="k_a",
            time_mix_r_k__weight=nn.Source("r_k", lambda values, _: values.ravel()),
            time_mix_ln="g_norm",
        ),
        **nn.by_layer(
            "model.layers.{}.",
            attn_norm="attn_norm",
            attn_norm_2="ffn_norm",
            channel_mix_lerp_k__weight="ffn.x_k",
            channel_mix_key="ffn.key",
            channel_mix_value="ffn.value",
        ),
        "output_norm": "model.norm",
        "output": "lm_head",
    }

    def block(self, c: Config) -> _rwkv.Block:
        return _rwkv.Block(c, TimeMix(c), _rwkv.ChannelMix(c))

    def __call__(self, batch: nn.Inputs) -> nn.Tensor | nn.Encoding:
        x, values = self.embed(batch), list[nn.Tensor]()
        for block in self.blk:
            x = block(x, values)
        return self.finish(x)

    def usual_hf_name(self, stored: str) -> str | None:
        """The six shares are numbered, so that they are stacked as experts are."""
        name = re.sub(rf"(?<=attn\.x_)[{_MIXED}]$", lambda one: str(_MIXED.index(one[0])), stored)
        return None if name.startswith("model.layers.0.attn.v_lora.") else name
