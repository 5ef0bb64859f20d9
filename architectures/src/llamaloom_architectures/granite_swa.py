"""Granite with sliding windows, attention sinks, and in some sizes experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import granite


class Config(granite.Config):
    hf_windows = full_first = True
    hf_defaults: ClassVar = {"attention_multiplier": 1, "logits_scaling": 1, "sliding_window": 128}

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    rope_pattern: list[bool] = nn.key("attention.rope_pattern", default=[])

    @model_validator(mode="after")
    def _check_pattern(self) -> "Config":
        if len(self.rope_pattern) not in (0, self.layers):
            raise ValueError(f"attention.rope_pattern is not for {self.layers} layers")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, bases = super().hf_settings(hf_config), hf_config.get("layer_rope_theta") or []
        if len(used := {*filter(None, bases)} or {given["rope_base"]}) > 1:
            raise UnsupportedError("More than one base in layer_rope_theta is not supported.")
        return given | {"rope_base": used.pop(), "rope_pattern": [*map(bool, bases)]}


class SharedExpert(nn.Module):
    flat = True

    def __init__(self, c: Config) -> None:
        self.ffn_up_shexp = nn.Linear(c.width, 2 * c.shared_width)
        self.ffn_down_shexp = nn.Linear(c.shared_width, c.width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        gate, up = self.ffn_up_shexp(x).split(*[self.ffn_down_shexp.inputs] * 2)
        return self.ffn_down_shexp(nn.gated(gate, up))


class Model(granite.Model):
    config_type = Config
    hf_classes = ("GraniteSWAForCausalLM", "GraniteMoeSWAForCausalLM")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_sinks__weight="self_attn.sinks",
            ffn_gate_inp="block_sparse_moe.router",
            ffn_gate_up_exps__weight="block_sparse_moe.experts.gate_up_proj",
            ffn_down_exps__weight="block_sparse_moe.experts.down_proj",
            ffn_up_shexp="shared_mlp.input_linear",
            ffn_down_shexp="shared_mlp.output_linear",
        ),
    }

    def block(self, c: Any) -> nn.Block:
        block = super().block(c)
        if c.experts and c.shared_width:
            vars(block.mlp).update(shared=SharedExpert(c))
        return block

    def mixer(self, c: Config) -> nn.SelfAttention:
        rotates = not c.rope_pattern or c.rope_pattern[c.layer]
        attention = nn.SelfAttention(c, self.rope_freqs if rotates else None, scale=c.scale)
        attention.attn_sinks = nn.Sinks(c.heads)
        return attention
