"""SmallThinker: ReLU experts, which a router chooses before attention."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn
from llamaloom.errors import UnsupportedError


class Config(nn.MixtureConfig):
    full_first = True

    windowed: list[bool] | int = nn.key("attention.sliding_window_pattern", default=4)
    experts: int = nn.key("expert_count", hf="moe_num_primary_experts", gt=0, le=4096)
    experts_used: int = nn.key("expert_used_count", hf="moe_num_active_primary_experts", gt=0)
    expert_width: int = nn.key("expert_feed_forward_length", hf="moe_ffn_hidden_size", gt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        windowed = [*map(bool, hf_config.get("sliding_window_layout") or ())]
        rotates = [*map(bool, hf_config.get("rope_layout") or [1] * given["layers"])]
        if rotates != windowed if any(windowed) else not all(rotates):
            raise UnsupportedError("A rope_layout other than that of the windows is not supported.")
        if any(windowed):
            given |= {"window": hf_config["sliding_window_size"], "windowed": windowed}
        return given | {"gating": 1 if hf_config.get("moe_primary_router_apply_softmax") else 2}


class Block(nn.Module):
    def __init__(self, c: Config, rope: nn.Rope | None) -> None:
        self.attn_norm, self.mixer = c.norm(), nn.SelfAttention(c, rope)
        self.ffn_norm, self.mlp = c.norm(), nn.Mixture(c, lambda gate, up: nn.relu(gate) * up)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        scores = self.mlp.ffn_gate_inp(x)
        x = x + self.mixer(self.attn_norm(x), positions)
        return x + self.mlp(self.ffn_norm(x), scores)


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("SmallThinkerForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.block_sparse_moe.",
            ffn_gate_inp="primary_router",
            ffn_gate_exps__weight="experts.{expert}.gate.weight",
            ffn_up_exps__weight="experts.{expert}.up.weight",
            ffn_down_exps__weight="experts.{expert}.down.weight",
        ),
    }

    def block(self, c: Config) -> Block:
        return Block(c, self.rope_freqs if c.own_window or not c.window else None)
