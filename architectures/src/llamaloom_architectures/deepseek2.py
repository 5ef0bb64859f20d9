"""DeepSeek V2 and V3, GLM-4.7-Flash and Kimi K2: keys and values come from one latent vector."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn
from llamaloom.errors import UnsupportedError


class Config(nn.MixtureConfig):
    """Newer files give `head_size` and `value_size` for that vector, and a head's in other keys."""

    hf_requires: ClassVar = {**nn.MixtureConfig.hf_requires, "rope_interleave": (True,)}

    query_rank: int = nn.key("attention.q_lora_rank", hf="q_lora_rank", default=0, ge=0)
    rank: int = nn.key("attention.kv_lora_rank", hf="kv_lora_rank", gt=0, le=4096)
    full_head_size: int = nn.key("attention.key_length_mla", default=0, ge=0, le=4096)
    full_value_size: int = nn.key("attention.value_length_mla", hf="v_head_dim", default=0, ge=0)
    yarn_slope: float = nn.key("rope.scaling.yarn_log_multiplier", default=0.0, ge=0)
    growth: float = nn.key("attention.temperature_scale", default=0.0, ge=0)
    growth_length: int = nn.key("attention.temperature_length", default=0, ge=0, lt=1 << 31)
    normalize: bool = nn.key("expert_weights_norm", hf="norm_topk_prob", default=False)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, rope = super().hf_settings(hf_config), nn.hf_rope(hf_config)
        if slope := rope.get("mscale_all_dim") if rope["rope_type"] == "yarn" else 0:
            if rope.get("mscale") != slope or "attention_factor" in rope:
                raise UnsupportedError(
                    "YaRN with mscale other than mscale_all_dim is not supported."
                )
            del given["rope_magnitude"]
            given["yarn_slope"] = 0.1 * slope
        if growth := rope.get("llama_4_scaling_beta"):
            given |= {"growth": growth, "growth_length": rope["original_max_position_embeddings"]}
        third = "DeepseekV2ForCausalLM" not in hf_config["architectures"]
        if not third and hf_config.get("topk_method", "greedy") == "greedy":
            given |= {"groups": 1, "groups_used": 1}
        rotated = hf_config["qk_rope_head_dim"]
        return (
            {"query_rank": 0, "shared_experts": 0}
            | given
            | {
                "kv_heads": 1,
                "head_size": given["rank"] + rotated,
                "value_size": given["rank"],
                "rope_size": rotated,
                "full_head_size": hf_config["qk_nope_head_dim"] + rotated,
                "gating": 2 if third else 1,
            }
        )

    def temperature(self) -> nn.AttentionTemperature:
        length = self.growth_length or self.rope_trained_context or self.context_length
        return nn.AttentionTemperature(self.growth, length)


class Attention(nn.Module):
    flat = True

    def __init__(self, c: Config, rope: nn.Rope | None, gain: float = 1.0) -> None:
        size, value = c.full_head_size or c.head_size, c.full_value_size or c.value_size
        self._config, self._rope, self._plain = c, (rope,), size - c.rope_size
        if c.query_rank:
            self.attn_q_a, self.attn_q_a_norm = (
                nn.Linear(c.width, c.query_rank),
                c.norm(c.query_rank),
            )
            self.attn_q_b = nn.Linear(c.query_rank, c.heads * size)
        else:
            self.attn_q = nn.Linear(c.width, c.heads * size)
        self.attn_kv_a_mqa, self.attn_kv_a_norm = (
            nn.Linear(c.width, c.rank + c.rope_size),
            c.norm(c.rank),
        )
        if c.full_head_size:
            self.attn_k_b = nn.HeadLinear(c.heads, self._plain, c.rank)
            self.attn_v_b = nn.HeadLinear(c.heads, c.rank, value)
        else:
            self.attn_kv_b = nn.Linear(c.rank, c.heads * (self._plain + value))
        self.attention = nn.Attention(
            c.heads,
            c.kv_heads,
            c.head_size,
            value_size=c.value_size,
            causal=c.causal,
            scale=gain**2 / math.sqrt(size),
            latent=bool(c.full_head_size),
        )
        self.attn_output = nn.Linear(c.heads * value, c.width)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        return self.attn_output(self.mix(x, positions))

    def mix(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        """The input of the output projection."""
        c, [rope], plain = self._config, self._rope, self._plain
        q, kv = nn.project(x, self.attn_q_a if c.query_rank else self.attn_q, self.attn_kv_a_mqa)
        low_q = self.attn_q_a_norm(q) if c.query_rank else q
        q = self.attn_q_b(low_q) if c.query_rank else q
        q = c.temperature()(q.split_heads(plain + c.rope_size), positions)
        q, q_turned = q.split(plain, c.rope_size)
        latent, k_turned = kv.split(c.rank, c.rope_size)
        k_turned = k_turned.split_heads(c.rope_size)
        if rope:
            q_turned, k_turned = rope(q_turned, positions), rope(k_turned, positions)
        latent = self.attn_kv_a_norm(latent)
        if not c.full_head_size:
            k, v = (
                self.attn_kv_b(latent).split_heads(plain + c.value_size).split(plain, c.value_size)
            )
            k = nn.join(k, k_turned.repeat_heads(c.heads))
            return self.attention(nn.join(q, q_turned), k, v)
        # The queries are taken to the latent vector's space, so that only it is remembered.
        q, latent = nn.join(self.attn_k_b(q), q_turned), latent.split_heads(c.rank)
        mixed = self.attend(q, nn.join(latent, k_turned), x, low_q, positions)
        return self.attn_v_b(mixed.split_heads(c.rank)).join_heads()

    def attend(self, q: nn.Tensor, k: nn.Tensor, *inputs: nn.Tensor) -> nn.Tensor:
        """The `inputs` are for an indexer: hidden states, low-rank queries and positions."""
        return self.attention(q, k)


def _by_head(values: nn.Values, c: Config) -> list[nn.Values]:
    return np.split(values.reshape(c.heads, -1, c.rank), [-c.full_value_size], 1)


class Model(nn.Decoder):
    config_type: ClassVar[type[Any]] = Config
    interleaved = hf_interleaved = runs_mtp = True
    hf_classes: ClassVar[tuple[str, ...]] = (
        *("DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM"),
        *("KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"),
    )
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **nn.by_layer(
            "model.layers.{}.self_attn.",
            attn_q_a="q_a_proj",
            attn_q_a_norm="q_a_layernorm",
            attn_q_b="q_b_proj",
            attn_kv_a_mqa="kv_a_proj_with_mqa",
            attn_kv_a_norm="kv_a_layernorm",
            attn_k_b=nn.Source(
                "kv_b_proj", lambda values, c: _by_head(values, c)[0].swapaxes(1, 2)
            ),
            attn_v_b=nn.Source("kv_b_proj", lambda values, c: _by_head(values, c)[1]),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        gain = 1 + c.yarn_slope * math.log(self.rope_freqs.stretch)
        return nn.Block(c, Attention(c, self.rope_freqs, gain), nn.feed_forward(c))

    def begin(self, c: Config) -> None:
        super().begin(c)
        if c.yarn_slope and self.rope_freqs.yarn_mix:  # The gain is on the whole head instead.
            self.rope_freqs.magnitude /= 1 + 0.1 * math.log(self.rope_freqs.stretch)

    def usual_hf_name(self, stored: str) -> str | None:
        stored = stored.replace("model.blocks.", "model.layers.")  # As transformers saves K2.5.
        return None if "mm_projector." in stored else super().usual_hf_name(stored)
