"""Qwen3.5's dense text models."""

from typing import ClassVar

import numpy as np

from llamaloom import nn

from . import _delta


class Delta(_delta.Delta):
    def __init__(self, c: _delta.Config) -> None:
        super().__init__(c)
        self.attn_qkv, self.attn_gate = (
            nn.Linear(c.width, sum(self.widths)),
            nn.Linear(c.width, c.delta_width),
        )
        self.ssm_beta, self.ssm_alpha = (
            nn.Linear(c.width, c.delta_heads),
            nn.Linear(c.width, c.delta_heads),
        )
        self.attn_qkv_gate = nn.Stacked(self.attn_qkv, self.attn_gate)
        self.ssm_beta_alpha = nn.Stacked(self.ssm_beta, self.ssm_alpha)

    def project(self, x: nn.Tensor) -> tuple[nn.Tensor, ...]:
        return nn.project(x, self.attn_qkv, self.attn_gate, self.ssm_beta, self.ssm_alpha)


class Model(_delta.Model):
    delta_type = Delta
    hf_classes = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    hf_names: ClassVar = _delta.names(
        attn_qkv="in_proj_qkv", attn_gate="in_proj_z", ssm_beta="in_proj_b", ssm_alpha="in_proj_a"
    )

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        c, part = self.config, name.split(".")[2] if name.startswith("blk.") else ""

        # A checkpoint has the heads of one key next to each other, and GGUF has them in turns.
        def in_turns(rows: nn.Values) -> nn.Values:
            grouped = rows.reshape(c.key_heads, c.delta_heads // c.key_heads, -1)
            return grouped.swapaxes(0, 1).reshape(rows.shape)

        if part in ("attn_qkv", "ssm_conv1d"):
            return np.concatenate([values[: -c.delta_width], in_turns(values[-c.delta_width :])])
        if part in ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt", "ssm_a"):
            return in_turns(values)
        return in_turns(values.T).T if part == "ssm_out" else super().from_hf(name, values)
