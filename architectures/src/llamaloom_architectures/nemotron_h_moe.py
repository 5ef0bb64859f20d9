"""Nemotron 3: Nemotron-H with experts, which have no gate, and may work in a latent space."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import nemotron_h


class Config(nemotron_h.Config, nn.MixtureConfig):
    hf_mlp: ClassVar = "E", "moe_intermediate_size"

    latent_width: int = nn.key("moe_latent_size", hf="moe_latent_size", default=0, ge=0)
    shared_width: int = nn.key(
        "expert_shared_feed_forward_length", hf="moe_shared_expert_intermediate_size", gt=0
    )

    @classmethod
    def from_hf_with_mtp(cls, hf_config: Mapping[str, Any]) -> "Config":
        """The MTP layer has both attention and experts."""
        c = cls.from_hf({**hf_config, "layers_block_type": nemotron_h.pattern(hf_config) + "E"})
        c.per_layer["kv_heads"][-1] = c.kv_heads
        return c.model_copy(update={"draft_layers": 1})


class Mixture(nn.Mixture):
    def __init__(self, c: Config) -> None:
        latent = c.latent_width
        routed = {"width": latent or c.width, "shared_width": 0, "shared_experts": 0}
        super().__init__(c.model_copy(update=routed))
        del self.ffn_gate_exps, self.ffn_gate_up_exps
        self.ffn_gate_inp, self.exp_probs_b = nn.Linear(c.width, c.experts), nn.Bias(c.experts)
        self.ffn_latent_down = nn.Linear(c.width, latent) if latent else None
        self.ffn_latent_up = nn.Linear(latent, c.width) if latent else None
        self.ffn_up_shexp = nn.Linear(c.width, c.shared_width)
        self.ffn_down_shexp = nn.Linear(c.shared_width, c.width)

    def __call__(self, x: nn.Tensor, scores: nn.Tensor | None = None) -> nn.Tensor:
        down, up = self.ffn_latent_down, self.ffn_latent_up
        y = super().__call__(down(x) if down else x, self.ffn_gate_inp(x))
        return (up(y) if up else y) + self.ffn_down_shexp(nn.relu_squared(self.ffn_up_shexp(x)))

    def hidden(self, x: nn.Tensor, chosen: nn.Tensor) -> nn.Tensor:
        return nn.relu_squared(self.ffn_up_exps(x, chosen))


class Model(nemotron_h.Model):
    config_type = Config
    runs_mtp = True
    hf_names: ClassVar = {
        **nemotron_h.Model.hf_names,
        **nn.by_layer(
            "backbone.layers.{}.mixer.",
            ffn_gate_inp="gate",
            exp_probs_b__bias="gate.e_score_correction_bias",
            ffn_latent_down="fc1_latent_proj",
            ffn_latent_up="fc2_latent_proj",
            ffn_up_exps__weight=("experts.{expert}.up_proj.weight", "experts.up_proj"),
            ffn_down_exps__weight=("experts.{expert}.down_proj.weight", "experts.down_proj"),
            ffn_up_shexp="shared_experts.up_proj",
            ffn_down_shexp="shared_experts.down_proj",
        ),
        **nn.by_layer(
            "backbone.layers.{}.",
            **{f"nextn__{name}": name for name in ("eh_proj", "enorm", "hnorm")},
            nextn__shared_head_norm="final_layernorm",
            post_attention_norm="second_norm",
        ),
    }

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return not super().converts(hf_config)

    def mlp(self, c: Config) -> Mixture:
        return Mixture(c)

    def mtp(self, c: Config) -> nn.MTP:
        block = nn.Block(c, nn.SelfAttention(c, None), Mixture(c), second="post_attention_norm")
        head = nn.MTP(self, c, block)
        head.nextn.shared_head_norm = nn.LayerNorm(c.width, c.epsilon)
        return head

    def usual_hf_name(self, stored: str) -> str | None:
        """A checkpoint has the MTP layer's attention and experts as two layers."""
        stored = stored.replace("mtp.layers.1.norm.", "mtp.layers.0.second_norm.")
        return super().usual_hf_name(stored.replace("mtp.layers.1.", "mtp.layers.0."))
