"""Ling 3: KDA with a bounded decay, and latent attention with a gate for each head."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from llamaloom import nn

from . import _kda, deepseek2


class Config(_kda.Config, nn.ClampedConfig):
    clamps_after = True
    hf_requires: ClassVar = {
        **_kda.Config.hf_requires,
        "no_kda_lora": (True,),
        "gated_attention_proj_granularity_type": ("head_wise",),
    }

    bounded: Literal[True] = nn.key("kda.safe_gate", hf="kda_safe_gate", default=True)
    bound: float = nn.key("kda.gate_lower_bound", hf="kda_lower_bound", lt=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        layers, group = hf_config["num_hidden_layers"], hf_config["layer_group_size"]
        kinds = (["linear_attention"] * (group - 1) + ["full_attention"]) * (layers // group)
        usual = {
            "layer_types": kinds + ["full_attention"] * (layers % group),
            "linear_head_dim": hf_config["head_dim"],
            "shared_expert_intermediate_size": hf_config.get("moe_shared_expert_intermediate_size"),
        }
        given = super().hf_settings(usual | dict(hf_config))
        for ours, theirs in ("expert_limits", "expert"), ("shared_limits", "share_expert"):
            if limits := hf_config.get(f"{theirs}_swiglu_limit_list"):
                given[ours] = [limit or 0 for limit in limits[:layers]]
        return given

    @classmethod
    def from_hf_with_mtp(cls, hf_config: Mapping[str, Any]) -> "Config":
        limits = {n: [*v, 0] for n, v in hf_config.items() if n.endswith("_limit_list") and v}
        return super().from_hf_with_mtp({**hf_config, **limits})


class Delta(_kda.Delta):
    def __init__(self, c: Config) -> None:
        super().__init__(c, low_rank=False)
        self.bound = c.bound

    def decay(self, step: nn.Tensor) -> nn.Tensor:
        return nn.sigmoid(step * self.ssm_a) * self.bound


class Attention(deepseek2.Attention):
    def __init__(self, c: Config, rope: nn.Rope, gain: float) -> None:
        super().__init__(c, rope, gain)
        self.attn_gate, self.size = nn.Linear(c.width, c.heads), c.full_value_size

    def mix(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        gates = nn.sigmoid(self.attn_gate(x)).split_heads(1)
        return (super().mix(x, positions).split_heads(self.size) * gates).join_heads()


class MTP(nn.MTP):
    """Files have its last norm as `layer_output_norm`."""

    def __init__(self, model: "Model", c: Config) -> None:
        super().__init__(model, c, model.block(c))
        self.nextn.shared_head_norm, self.layer_output_norm = None, c.norm()
        self._target = (model,)

    def draft(self, batch: nn.Inputs, hidden: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        [model] = self._target
        x = self.layer_output_norm(self.mix(self.nextn(model.embed(batch), hidden), batch))
        return model.output(x), x


class Model(deepseek2.Model):
    config_type = Config
    runs_mtp = True
    hf_classes = ("BailingMoeV3ForCausalLM", "BailingHybridForCausalLM")
    hf_names: ClassVar = {
        **_kda.NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            ssm_f_a="self_attn.f_proj",
            ssm_g_a="self_attn.g_proj",
            ssm_a=nn.Source("self_attn.A_log", lambda values, _: np.exp(values)),
            attn_gate="self_attn.g_proj",
            attn_output=("self_attn.o_proj", "self_attn.dense"),
            layer_output_norm="final_layernorm",
            exp_probs_b__bias="mlp.gate.expert_bias",
        ),
        "token_embd": "model.word_embeddings",
    }

    def block(self, c: Any) -> nn.Block:
        gain = 1 + c.yarn_slope * math.log(self.rope_freqs.stretch)
        mixer = Attention(c, self.rope_freqs, gain) if c.kv_heads else Delta(c)
        return nn.Block(c, mixer, nn.GatedMLP(c) if c.is_dense else nn.Mixture(c, *c.gates()))

    def mtp(self, c: Config) -> MTP:
        return MTP(self, c)

    def usual_hf_name(self, stored: str) -> str | None:
        return super().usual_hf_name(stored.replace(".attention.", ".self_attn."))
