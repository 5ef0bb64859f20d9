"""Qwen3-Next, whose projections are laid out by key head."""

from typing import ClassVar

import numpy as np

from llamaloom import nn

from . import _delta


class Delta(_delta.Delta):
    """Older files have `ssm_in` in place of the first two projections."""

    def __init__(self, c: _delta.Config) -> None:
        super().__init__(c, repeats=c.delta_heads // c.key_heads)
        self.attn_qkv, self.attn_gate = (
            nn.Linear(c.width, sum(self.widths)),
            nn.Linear(c.width, c.delta_width),
        )
        self.ssm_in = nn.Stacked(self.attn_qkv, self.attn_gate)
        self.ssm_ba = nn.Linear(c.width, 2 * c.delta_heads)

    def project(self, x: nn.Tensor) -> tuple[nn.Tensor, ...]:
        size, values = self.size, self.size * self.repeats
        if self.ssm_in:
            parts = (
                self.ssm_in(x).split_heads(2 * (size + values)).split(size, size, values, values)
            )
            q, k, v, gate = (part.join_heads() for part in parts)
            qkv, rates = nn.join(nn.join(q, k), v), self.ssm_ba(x)
        else:
            qkv, gate, rates = nn.project(x, self.attn_qkv, self.attn_gate, self.ssm_ba)
        beta, alpha = rates.split_heads(2 * self.repeats).split(self.repeats, self.repeats)
        return qkv, gate, beta.join_heads(), alpha.join_heads()


def _parts(values: nn.Values, c: _delta.Config) -> list[nn.Values]:
    ends = np.cumsum([c.delta_size, c.delta_size, c.delta_width // c.key_heads])
    return [
        part.reshape(-1, c.width)
        for part in np.split(values.reshape(c.key_heads, -1, c.width), ends, 1)
    ]


class Model(_delta.Model):
    delta_type = Delta
    hf_classes = ("Qwen3NextForCausalLM",)
    hf_names: ClassVar = _delta.names(
        attn_qkv=nn.Source("in_proj_qkvz", lambda values, c: np.concatenate(_parts(values, c)[:3])),
        attn_gate=nn.Source("in_proj_qkvz", lambda values, c: _parts(values, c)[3]),
        ssm_ba="in_proj_ba",
    )
