"""Mamba and Falcon Mamba: a selective state space in place of attention, and no MLP."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn


class Config(nn.Config):
    harmless_keys = ("feed_forward_length", "attention.head_count", "attention.head_count_kv")
    hf_defaults: ClassVar = {"max_position_embeddings": 1 << 20}
    hf_requires: ClassVar = {"hidden_act": ("silu",)}

    epsilon: float = nn.key("attention.layer_norm_rms_epsilon", hf="layer_norm_epsilon", ge=0, le=1)
    taps: int = nn.key("ssm.conv_kernel", hf="conv_kernel", gt=1, le=256)
    inner: int = nn.key("ssm.inner_size", gt=0, le=1 << 24)
    state_size: int = nn.key("ssm.state_size", hf="state_size", gt=0, le=4096)
    steps: int = nn.key("ssm.time_step_rank", hf=("num_heads", "time_step_rank"), gt=0)
    normed: bool = nn.key("ssm.dt_b_c_rms", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, width = super().hf_settings(hf_config), hf_config["hidden_size"]
        stated = "num_heads" not in hf_config and hf_config.get("intermediate_size")
        return given | {
            "inner": stated or hf_config["expand"] * width,
            "steps": -(-width // 16) if given["steps"] == "auto" else given["steps"],
            "normed": "FalconMambaForCausalLM" in hf_config["architectures"],
        }

    def norm(self) -> nn.RMSNorm:
        return nn.RMSNorm(self.width, self.epsilon)


class HybridConfig(nn.DecoderConfig):
    """The config of a decoder that has Mamba's layers among its own."""

    taps: int = nn.key("ssm.conv_kernel", hf=("mamba_d_conv", "conv_kernel"), gt=1, le=256)
    inner: int = nn.key("ssm.inner_size", gt=0, le=1 << 24)
    state_size: int = nn.key(
        "ssm.state_size", hf=("mamba_d_state", "ssm_state_size"), gt=0, le=4096
    )
    steps: int = nn.key(
        "ssm.time_step_rank", hf=("mamba_n_heads", "mamba_num_heads", "mamba_dt_rank"), gt=0
    )


class Mixer(nn.Module):
    flat = True

    def __init__(self, c: Any) -> None:
        self._config = c
        self.ssm_in, self.ssm_conv1d = (
            nn.Linear(c.width, 2 * c.inner),
            nn.Convolution(c.inner, c.taps, activation=nn.silu),
        )
        self.ssm_x = nn.Linear(c.inner, c.steps + 2 * c.state_size)
        self.ssm_dt = nn.Linear(c.steps, c.inner)
        self.ssm_a, self.ssm_d = nn.Weight(c.inner, c.state_size, exact=True), nn.Weight(c.inner)
        self.scan, self.ssm_out = nn.Scan(c.inner, 1, c.state_size), nn.Linear(c.inner, c.width)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        c = self._config
        x, gate = self.ssm_in(x).split(c.inner, c.inner)
        x = self.ssm_conv1d(x)
        step, *others = self.normalize(*self.ssm_x(x).split(c.steps, c.state_size, c.state_size))
        write, read = (part.split_heads(c.state_size) for part in others)
        y = self.scan(x.split_heads(1), self.ssm_dt(step), write, read, rates=self.ssm_a)
        return self.ssm_out(nn.gated(gate, y.join_heads() + x * self.ssm_d))

    def normalize(self, *parts: nn.Tensor) -> list[nn.Tensor]:
        """The step, B and C."""
        c = self._config
        return [nn.rms_norm(part, c.epsilon) if c.normed else part for part in parts]


class Block(nn.Module):
    def __init__(self, c: Any, mixer: Callable[[nn.Tensor, nn.Tensor], nn.Tensor]) -> None:
        self.attn_norm, self.mixer = c.norm(), mixer

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return x + self.mixer(self.attn_norm(x), positions)


def names(prefix: str) -> nn.Names:
    return nn.by_layer(
        prefix,
        ssm_in="in_proj",
        ssm_conv1d="conv1d",
        ssm_x="x_proj",
        ssm_dt="dt_proj",
        ssm_a=nn.Source("A_log", lambda values, _: -np.exp(values)),
        ssm_d="D",
        ssm_out="out_proj",
    )


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("MambaForCausalLM", "FalconMambaForCausalLM")
    hf_names: ClassVar = {
        "token_embd": ("backbone.embeddings", "backbone.embedding"),
        "blk.{}.attn_norm": "backbone.layers.{}.norm",
        **names("backbone.layers.{}.mixer."),
        "output_norm": "backbone.norm_f",
        "output": "lm_head",
    }

    def begin(self, c: Config) -> None:
        """It needs no positions."""

    def block(self, c: Any) -> Block:
        return Block(c, Mixer(c))
