"""MiMo V2: short sliding windows with sinks and more KV heads, and values smaller than keys."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.MixtureConfig, nn.WindowRopeConfig):
    dense_anywhere = True
    hf_mtp_layer: ClassVar = {
        "layer_types": "sliding_attention",
        "mlp_layer_types": "dense",
        "hybrid_layer_pattern": 1,
        "moe_layer_freq": 0,
    }
    hf_defaults: ClassVar = {"partial_rotary_factor": 0.334, "attention_value_scale": 0.707}
    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "scoring_func": ("sigmoid",)}

    epsilon: float = nn.key(
        "attention.layer_norm_rms_epsilon", hf=("rms_norm_eps", "layernorm_epsilon"), ge=0, le=1
    )
    value_size: int = nn.key("attention.value_length", hf="v_head_dim", gt=0, le=4096)
    value_scale: float = nn.key("attention.value_scale", hf="attention_value_scale", default=0.0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        hf = dict(hf_config)
        if not hf.get("layer_types"):
            pattern = hf["hybrid_layer_pattern"]
            hf["layer_types"] = ["sliding_attention" if n else "full_attention" for n in pattern]
        if earlier := hf.get("sliding_window_size"):  # It does not count the token itself.
            hf["sliding_window"] = earlier + 1
        given = super().hf_settings(hf)
        full = given["kv_heads"]
        local = hf.get("swa_num_key_value_heads") or 2 * full
        return given | {
            "kv_heads": [local if windowed else full for windowed in given["windowed"]],
            "window_base": hf.get("swa_rope_theta") or given["window_base"],
            "gating": 2,
        }


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope)
        self.attn_sinks, self._value_scale = nn.optional(nn.Sinks(c.heads)), c.value_scale or 1

    def mix(self, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return super().mix(q, k, v, positions) * self._value_scale


class MTP(nn.MTP):
    """llama.cpp's converter gives its last norm another name."""

    def __init__(self, model: "Model", c: Config) -> None:
        super().__init__(model, c, model.block(c), normed=False)
        self.layer_output_norm = nn.optional(c.norm())

    def finish(self, x: nn.Tensor) -> nn.Tensor:
        return self.layer_output_norm(x) if self.layer_output_norm else super().finish(x)


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("MiMoV2FlashForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "blk.{}.attn_qkv": (),  # V2.5's has its rows in the order of tensor-parallel ranks.
        "blk.{}.attn_sinks.weight": "model.layers.{}.self_attn.attention_sink_bias",
        **nn.by_layer(
            "model.layers.{}.", ffn_norm=("post_attention_layernorm", "pre_mlp_layernorm")
        ),
    }

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.window_rope = c.window_rope()

    def block(self, c: Config) -> nn.Block:
        rope = self.window_rope if c.own_window else self.rope_freqs
        return nn.Block(c, Attention(c, rope), nn.feed_forward(c))

    def mtp(self, c: Config) -> MTP:
        return MTP(self, c)
