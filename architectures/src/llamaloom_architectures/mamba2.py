"""Mamba-2, whose state decays alike within a head."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import mamba


class Config(mamba.Config):
    state_groups: int = nn.key("ssm.group_count", hf="n_groups", gt=0)


class HybridConfig(mamba.HybridConfig):
    state_groups: int = nn.key("ssm.group_count", hf=("mamba_n_groups", "n_groups"), gt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        least, most = hf_config.get("time_step_limit") or (0, math.inf)
        if least or most not in (math.inf, {"__float__": "Infinity"}):
            raise UnsupportedError("A time_step_limit is not supported.")
        return super().hf_settings(hf_config)


class Mixer(nn.Module):
    """`steps` of the config is the number of heads."""

    flat = True

    def __init__(self, c: Any) -> None:
        self._config, self._states = c, c.state_groups * c.state_size
        self.ssm_in = nn.Linear(c.width, 2 * c.inner + 2 * self._states + c.steps)
        self.ssm_conv1d = nn.Convolution(c.inner + 2 * self._states, c.taps, activation=nn.silu)
        self.ssm_dt = nn.Bias(c.steps)
        self.ssm_a, self.ssm_d = (
            nn.Weight(c.steps, 1, exact=True),
            nn.Weight(c.steps, 1, exact=True),
        )
        self.scan = nn.Scan(c.steps, c.inner // c.steps, c.state_size)
        self.ssm_norm = nn.Scale(c.state_groups, c.inner // c.state_groups)
        self.ssm_out = nn.Linear(c.inner, c.width)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        c, states = self._config, self._states
        gate, x, step = self.ssm_in(x).split(c.inner, c.inner + 2 * states, c.steps)
        x, *others = self.ssm_conv1d(x).split(c.inner, states, states)
        write, read = (part.split_heads(c.state_size) for part in others)
        x = x.split_heads(self.scan.head_size)
        y = self.scan(x, self.ssm_dt(step), write, read, rates=self.ssm_a) + x * self.ssm_d
        y = nn.gated(gate, y.join_heads())
        if self.ssm_norm:  # A family may make it optional.
            groups = y.split_heads(c.inner // c.state_groups)
            y = self.ssm_norm(nn.rms_norm(groups, c.epsilon)).join_heads()
        return self.ssm_out(y)


def names(prefix: str) -> nn.Names:
    norm = nn.Source("norm", lambda values, c: values.reshape(c.state_groups, -1))
    return {**mamba.names(prefix), **nn.by_layer(prefix, ssm_dt__bias="dt_bias", ssm_norm=norm)}


class Model(mamba.Model):
    config_type = Config
    hf_classes = ("Mamba2ForCausalLM",)
    hf_names: ClassVar = {**mamba.Model.hf_names, **names("backbone.layers.{}.mixer.")}

    def block(self, c: Config) -> mamba.Block:
        return mamba.Block(c, Mixer(c))
