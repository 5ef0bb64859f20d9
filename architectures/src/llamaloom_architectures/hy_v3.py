"""Tencent's Hy3: Qwen3's attention, and experts with a sigmoid router and a shared one."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig):
    dense_anywhere = True
    hf_defaults: ClassVar = {"first_k_dense_replace": 1, "route_norm": True}
    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "moe_router_use_sigmoid": (True,)}

    normalize: bool = nn.key("expert_weights_norm", hf="route_norm", default=False)
    routed_scale: float = nn.key("expert_weights_scale", hf="router_scaling_factor", default=1)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, shared = super().hf_settings(hf_config), hf_config["num_shared_experts"]
        return given | {"shared_width": shared * given["expert_width"], "gating": 2}


class BareBias(nn.Bias):
    """This family's files name the router's bias without `.bias`."""

    flat = True

    def __init__(self, width: int) -> None:
        self.exp_probs_b = nn.Weight(width)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return x + self.exp_probs_b


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("HYV3ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.mlp.",
            ffn_gate_inp="router.gate",
            exp_probs_b="expert_bias",
            ffn_gate_shexp="shared_mlp.gate_proj",
            ffn_up_shexp="shared_mlp.up_proj",
            ffn_down_shexp="shared_mlp.down_proj",
        ),
    }

    def block(self, c: Config) -> nn.Block:
        if isinstance(mlp := nn.feed_forward(c), nn.Mixture):
            mlp.exp_probs_b = BareBias(c.experts)
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), mlp)
