"""Step 3.5 Flash and Step 3.7's text side: a gate for each head, and clamped experts."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_SHARES = {"full_attention": 0.5, "sliding_attention": 1}
"""How much of a head rotates. GGUF has no key for the half."""


class Config(nn.ClampedConfig, nn.WindowRopeConfig):
    clamps_after = dense_anywhere = True
    hf_mtp_layer: ClassVar = {
        "layer_types": "sliding_attention",
        "mlp_layer_types": "dense",
        "swiglu_limits": 0,
        "swiglu_limits_shared": 0,
    }
    harmless_keys = ("moe_every_n_layers",)
    hf_defaults: ClassVar = {"rms_norm_eps": 1e-5, "norm_expert_weight": True}
    hf_requires: ClassVar = {"moe_router_activation": ("sigmoid",)}

    kv_heads: int = nn.key(
        "attention.head_count_kv", hf=("num_key_value_heads", "num_attention_groups"), ge=0
    )
    experts: int = nn.key("expert_count", hf=("moe_num_experts", "n_routed_experts"), ge=0, le=4096)
    experts_used: int = nn.key("expert_used_count", hf=("moe_top_k", "num_experts_per_tok"), ge=0)
    shared_width: int = nn.key(
        "expert_shared_feed_forward_length", hf="share_expert_dim", default=0, ge=0
    )
    normalize: bool = nn.key("expert_weights_norm", hf="norm_expert_weight", default=False)
    routed_scale: float = nn.key("expert_weights_scale", hf="moe_router_scaling_factor", default=1)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf := _as_in_transformers(hf_config))
        ropes, count = hf["rope_parameters"], given["layers"]
        if any(rope.get("partial_rotary_factor", 1) != _SHARES[k] for k, rope in ropes.items()):
            raise UnsupportedError(
                f"Other partial_rotary_factors than {_SHARES} are not supported."
            )
        if hf.get("query_pre_attn_scalar") not in (None, given["head_size"]):
            raise UnsupportedError("A query_pre_attn_scalar other than head_dim is not supported.")
        local = hf.get("attention_other_setting") or {}
        heads = hf.get("num_sliding_attention_heads") or local.get("num_attention_heads")
        for name, own in ("heads", heads), ("kv_heads", local.get("num_attention_groups")):
            given[name] = [own if own and one else given[name] for one in given["windowed"]]
        for name, key in (
            ("expert_limits", "swiglu_limits"),
            ("shared_limits", "swiglu_limits_shared"),
        ):
            given[name] = [limit or 0 for limit in hf.get(key) or [0] * count][:count]
        return given | {"rope_size": given["head_size"], "gating": 2}


def _as_in_transformers(hf: Mapping[str, Any]) -> dict[str, Any]:
    """The published lists have an entry for each layer, and more for multi-token prediction."""
    kinds = hf["layer_types"][: hf["num_hidden_layers"]]
    usual = {**hf, "layer_types": kinds, "rope_scaling": None}
    if isinstance(bases := hf.get("rope_theta"), list):
        usual["rope_parameters"] = ropes = {
            kind: {"rope_theta": base, "partial_rotary_factor": share}
            for kind, base, share in zip(kinds, bases, hf["partial_rotary_factors"], strict=False)
        }
        ropes["full_attention"] |= hf.get("rope_scaling") or {}
    if listed := hf.get("moe_layers_enum"):
        sparse = {*map(int, listed.split(",") if isinstance(listed, str) else listed)}
        usual["moe_layer_freq"] = [layer in sparse for layer in range(len(kinds))]
    return usual


class HalfRope(nn.Rope):
    """It turns half of the values that the file says, and its factors are padded to the whole."""

    def __init__(self, c: Config) -> None:
        super().__init__(c.model_copy(update={"rope_size": c.rope_size // 2}))
        self.weight = nn.Weight(self.size, optional=True)

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, nn.Values]:
        derived = super().derive_weights(hf_config).items()
        return {name: np.append(factors, np.ones_like(factors)) for name, factors in derived}


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("Step3p5ForCausalLM", "Step3p7ForConditionalGeneration")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.",
            attn_gate="self_attn.g_proj",
            nextn__shared_head_norm="transformer.shared_head.norm",
            nextn__shared_head_head="transformer.shared_head.output",
            ffn_gate_inp="moe.gate",
            exp_probs_b__bias="moe.router_bias",
            ffn_gate_exps__weight="moe.gate_proj.weight",
            ffn_up_exps__weight="moe.up_proj.weight",
            ffn_down_exps__weight="moe.down_proj.weight",
            ffn_gate_shexp="share_expert.gate_proj",
            ffn_up_shexp="share_expert.up_proj",
            ffn_down_shexp="share_expert.down_proj",
        ),
    }

    def begin(self, c: Config) -> None:
        self.rope_freqs, self.window_rope = HalfRope(c), c.window_rope()

    def block(self, c: Config) -> nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        attention = nn.GatedAttention(c, rope, normed=True, by_head=True)
        return nn.Block(c, attention, nn.feed_forward(c, *c.gates()))

    def mtp(self, c: Config) -> nn.MTP:
        return nn.MTP(self, c, self.block(c), normed=False, own_output=True)

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith("vit_large_projector.") else super().usual_hf_name(stored)

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name.endswith("norm.weight") else values
