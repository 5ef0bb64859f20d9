"""The dense Hunyuan, which normalizes queries and keys after RoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn


class Config(nn.DecoderConfig):
    hf_requires: ClassVar = {**nn.DecoderConfig.hf_requires, "use_cla": (False,)}

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        rope = nn.hf_rope(hf_config)
        if rope["rope_type"] == "dynamic" and rope.get("alpha"):  # NTK scaling by a fixed amount.
            size = hf_config.get("head_dim") or (
                hf_config["hidden_size"] // hf_config["num_attention_heads"]
            )
            base = rope["rope_theta"] * rope["alpha"] ** (size / (size - 2))
            hf_config = {**hf_config, "rope_scaling": {"rope_theta": base}}
        return super().hf_settings(hf_config)


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope, normed=True)

    def mix(self, q: nn.Tensor, k: nn.Tensor, v: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        q, k, v = (one.split_heads(self.attention.head_size) for one in (q, k, v))
        return self.attention(*self.normalize(*self.rotate(q, k, positions)), v)


class Model(nn.Decoder):
    config_type = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("HunYuanDenseV1ForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.self_attn.", attn_q_norm="query_layernorm", attn_k_norm="key_layernorm"
        ),
    }

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, Attention(c, self.rope_freqs), nn.GatedMLP(c))
