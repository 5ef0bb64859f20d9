"""RWKV-6 (Finch): linear attention whose decay and token shift depend on the token."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _rwkv

_MIXED = "wkvrg"
"""What a token is mixed with the previous one for, in the order of `time_mix_lerp_fused`."""


class Config(_rwkv.Config):
    mix_rank: int = nn.key("time_mix_extra_dim", gt=0)
    decay_rank: int = nn.key("time_decay_extra_dim", gt=0)
    halving: int = nn.key("rescale_every_n_layers", hf="rescale_every", default=0, ge=0)
    """The residual stream is halved after so many layers, and later layers add that much less."""
    fused: bool = nn.key("fused", default=True, exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        width = hf_config["hidden_size"]
        rank = 64 if width == 4096 else 32
        usual = {"hidden_width": width * 7 // 64 * 32, "mix_rank": rank, "decay_rank": 2 * rank}
        return usual | super().hf_settings(hf_config)

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return {"fused": "blk.0.time_mix_lerp_w.weight" not in shapes}


class TimeMix(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        self.time_mix_lerp_x, self.rank = nn.Scale(c.width), c.mix_rank
        self.time_mix_lerp_fused = nn.Scale(len(_MIXED), 1, 1, c.width) if c.fused else None
        self._lerps = () if c.fused else tuple(nn.Scale(c.width) for _ in _MIXED)
        for letter, lerp in zip(_MIXED, self._lerps, strict=False):  # As older files have them.
            setattr(self, f"time_mix_lerp_{letter}", lerp)
        self.time_mix_w1 = nn.Linear(c.width, len(_MIXED) * c.mix_rank)
        self.time_mix_w2 = nn.HeadLinear(len(_MIXED), c.mix_rank, c.width)
        self.time_mix_receptance, self.time_mix_key, self.time_mix_value, self.time_mix_gate = (
            nn.Linear(c.width, c.width) for _ in range(4)
        )
        self.time_mix_decay_w1 = nn.Linear(c.width, c.decay_rank)
        self.time_mix_decay_w2 = nn.Linear(c.decay_rank, c.width)
        self.time_mix_decay = nn.Scale(c.width)
        self.time_mix_first = nn.Scale(c.width // c.head_size, c.head_size)
        self.wkv, self.time_mix_ln = _rwkv.WKV(c, "rwkv_wkv6"), _rwkv.GroupNorm(c)
        self.time_mix_output = nn.Linear(c.width, c.width)

    def __call__(self, x: nn.Tensor, change: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        hidden = nn.tanh(self.time_mix_w1(x + self.time_mix_lerp_x(change)))
        shares, fused = self.time_mix_w2(hidden.split_heads(self.rank)), self.time_mix_lerp_fused
        xw, xk, xv, xr, xg = (
            x
            + change * (shares[:, n] + (fused.weight[n, 0, 0] if fused else self._lerps[n].weight))
            for n in range(len(_MIXED))
        )
        r, k, v = self.time_mix_receptance(xr), self.time_mix_key(xk), self.time_mix_value(xv)
        w = self.time_mix_decay_w2(nn.tanh(self.time_mix_decay_w1(xw))) + self.time_mix_decay.weight
        y = self.wkv(k, v, r, self.time_mix_first.weight, nn.exp(-nn.exp(w)))
        return self.time_mix_output(nn.gated(self.time_mix_gate(xg), self.time_mix_ln(y)))


class ChannelMix(_rwkv.ChannelMix):
    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.channel_mix_lerp_r = nn.Scale(c.width)
        self.channel_mix_receptance = nn.Linear(c.width, c.width)

    def __call__(self, x: nn.Tensor, change: nn.Tensor) -> nn.Tensor:
        gate = self.channel_mix_receptance(x + self.channel_mix_lerp_r(change))
        return super().__call__(x, change) * nn.sigmoid(gate)


def _transposed(name: str) -> Any:
    return nn.Source(name, lambda values, _: values.swapaxes(-1, -2))


class Model(_rwkv.Model):
    config_type = Config
    hf_classes = ("Rwkv6ForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": "rwkv.embeddings",
        "token_embd_norm": "rwkv.blocks.0.pre_ln",
        **nn.by_layer("rwkv.blocks.{}.", attn_norm="ln1", attn_norm_2="ln2"),
        **nn.by_layer(
            "rwkv.blocks.{}.attention.",
            **{f"time_mix_{n}": n for n in ("receptance", "key", "value", "gate", "output")},
            **{f"time_mix_w{n}__weight": _transposed(f"time_maa_w{n}") for n in "12"},
            **{f"time_mix_decay_w{n}__weight": _transposed(f"time_decay_w{n}") for n in "12"},
            time_mix_lerp_x__weight="time_maa_x",
            time_mix_lerp_fused__weight="time_maa_{expert}",
            time_mix_decay__weight="time_decay",
            time_mix_first__weight="time_faaaa",
            time_mix_ln="ln_x",
        ),
        **nn.by_layer(
            "rwkv.blocks.{}.feed_forward.",
            **{f"channel_mix_{n}": n for n in ("receptance", "key", "value")},
            **{f"channel_mix_lerp_{n}__weight": f"time_maa_{n}" for n in "kr"},
        ),
        "output_norm": "rwkv.ln_out",
        "output": "head",
    }

    def block(self, c: Config) -> _rwkv.Block:
        halves = c.halving and (c.layer + 1) % c.halving == 0
        return _rwkv.Block(c, TimeMix(c), ChannelMix(c), 0.5 if halves else 1)

    def usual_hf_name(self, stored: str) -> str | None:
        """The five shares are numbered, so that they are stacked as experts are."""
        letter = rf"(?<=attention\.time_maa_)[{_MIXED}]$"
        return re.sub(letter, lambda one: str(_MIXED.index(one[0])), stored)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        found = re.match(r"blk\.(\d+)\.(time_mix_output|channel_mix_value)\.", name)
        every = self.config.halving
        return values / 2 ** (int(found[1]) // every) if found and every else values
