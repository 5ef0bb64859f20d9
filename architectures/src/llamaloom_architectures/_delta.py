"""What Qwen3-Next and Qwen3.5 share: gated delta-rule layers, with gated attention among them."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError


class Config(nn.MixtureConfig):
    taps: int = nn.key("ssm.conv_kernel", hf="linear_conv_kernel_dim", gt=1, le=256)
    delta_size: int = nn.key("ssm.state_size", hf="linear_key_head_dim", gt=0, le=4096)
    delta_heads: int = nn.key("ssm.time_step_rank", hf="linear_num_value_heads", gt=0, le=4096)
    key_heads: int = nn.key("ssm.group_count", hf="linear_num_key_heads", gt=0)
    delta_width: int = nn.key("ssm.inner_size")
    interval: int = nn.key("full_attention_interval", hf="full_attention_interval", default=4, gt=0)
    recurrent: list[bool] = nn.key("attention.recurrent_layers", default=[])
    # For the axes of an image. A text has one position on all of them, which makes it plain RoPE.
    rope_sections: list[int] = nn.key("rope.dimension_sections", default=[])
    section_order: Literal["tyxz", "zyxt"] = nn.key("rope.section_order", default="tyxz")

    @model_validator(mode="after")
    def _check(self) -> "Config":
        if self.delta_heads % self.key_heads:
            raise ValueError(f"{self.delta_heads} heads cannot share {self.key_heads} key heads")
        if self.delta_width != self.delta_heads * self.delta_size:
            raise ValueError("the delta rule's keys and values differ in size")
        if len(self.recurrent) not in (0, self.layers):
            raise ValueError(f"the kinds of layer do not add up to {self.layers}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        kinds = hf_config.get("layer_types") or []
        if unknown := set(kinds) - {"linear_attention", "full_attention"}:
            raise UnsupportedError(f"Layers of the type {unknown.pop()!r} are not supported.")
        sections = (hf_config.get("rope_parameters") or {}).get("mrope_section", [11, 11, 10])
        return super().hf_settings({"partial_rotary_factor": 0.25, **hf_config}) | {
            "delta_width": hf_config["linear_num_value_heads"] * hf_config["linear_value_head_dim"],
            "recurrent": [kind == "linear_attention" for kind in kinds],
            "rope_sections": [*sections, 0][:4],
        }


class Attention(nn.SelfAttention):
    """Each head's queries are followed by a gate for its result."""

    def queries(self, c: nn.DecoderConfig) -> nn.Linear:
        return nn.Linear(c.width, 2 * c.heads * c.head_size)

    def mix(self, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        size = self.attention.head_size
        q, gate = q.split_heads(2 * size).split(size, size)
        return super().mix(q, k, v, positions) * nn.sigmoid(gate.join_heads())


class Delta(nn.Module, abc.ABC):
    """With `repeats`, so many heads in a row share a key. Without, the keys take turns."""

    flat = True

    def __init__(self, c: Config, *, repeats: int = 1) -> None:
        self.size, self.repeats, keys = c.delta_size, repeats, c.key_heads * c.delta_size
        self.widths = keys, keys, c.delta_width
        self.ssm_conv1d = nn.Convolution(sum(self.widths), c.taps, activation=nn.silu)
        self.ssm_dt, self.ssm_a = nn.Bias(c.delta_heads), nn.Weight(c.delta_heads)
        self.delta = nn.DeltaRule(c.delta_heads, c.key_heads * repeats, c.delta_size)
        self.ssm_norm, self.ssm_out = c.norm(c.delta_size), nn.Linear(c.delta_width, c.width)

    @abc.abstractmethod
    def project(self, x: nn.Tensor) -> tuple[nn.Tensor, ...]:
        """The queries, keys and values together, the gate, the rate and the decay."""

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        qkv, gate, beta, alpha = self.project(x)
        parts = self.ssm_conv1d(qkv).split(sum(self.widths[:2]), self.widths[2])
        qk, v = (part.split_heads(self.size) for part in parts)
        qk = nn.unit_length(qk, 1e-6).repeat_heads(self.repeats)
        q, k = qk[:, : self.delta.key_heads], qk[:, self.delta.key_heads :]
        decay = nn.softplus(self.ssm_dt(alpha)) * self.ssm_a
        mixed = self.ssm_norm(self.delta(q, k, v, decay=decay, rate=nn.sigmoid(beta)))
        return self.ssm_out(self.gated(gate, mixed.join_heads()))

    def gated(self, gate: nn.Tensor, x: nn.Tensor) -> nn.Tensor:
        return nn.gated(gate, x)


def names(**projections: Any) -> nn.Names:
    own = nn.by_layer(
        "model.layers.{}.linear_attn.",
        ssm_conv1d="conv1d",
        ssm_dt__bias="dt_bias",
        ssm_a=nn.Source("A_log", lambda values, _: -np.exp(values)),
        ssm_norm="norm",
        ssm_out="out_proj",
        **projections,
    )
    return {**nn.DECODER_NAMES, **own}


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    delta_type: ClassVar[type[Delta]]

    def begin(self, c: Config) -> None:
        # The order counts only for images, which a model with no axes refuses.
        self.rope_freqs = nn.Rope(c).take_turns(
            c.rope_sections if c.section_order == "tyxz" else ()
        )

    def block(self, c: Config) -> nn.Block:
        recurrent = c.recurrent[c.layer] if c.recurrent else (c.layer + 1) % c.interval
        recurrent = recurrent and c.layer < c.layers - c.draft_layers
        mixer = self.delta_type(c) if recurrent else Attention(c, self.rope_freqs, normed=True)
        return nn.Block(c, mixer, nn.feed_forward(c), second="post_attention_norm")

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name.endswith("norm.weight") and "ssm_" not in name else values
