"""MiniCPM3: MiniCPM with DeepSeek V2's attention. Its files cache whole keys and values."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn

from . import deepseek2, minicpm


class Config(minicpm.Config):
    query_rank: int = nn.key("attention.q_lora_rank", hf="q_lora_rank", default=0, ge=0)
    rank: int = nn.key("attention.kv_lora_rank", hf="kv_lora_rank", gt=0, le=4096)

    @model_validator(mode="before")
    @classmethod
    def _fill_in_value_size(cls, keys: dict[str, Any]) -> dict[str, Any]:
        """llama.cpp's converter leaves it out, although it is not the size of a key."""
        width, heads = keys.get("embedding_length"), keys.get("attention.head_count")
        return {"attention.value_length": width // heads} | keys if width and heads else keys

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given, rotated = super().hf_settings(hf_config), hf_config["qk_rope_head_dim"]
        return given | {
            "head_size": hf_config["qk_nope_head_dim"] + rotated,
            "value_size": hf_config.get("v_head_dim") or given["width"] // given["heads"],
            "rope_size": rotated,
        }


class Model(minicpm.Model):
    config_type = Config
    interleaved = False
    hf_classes = ("MiniCPM3ForCausalLM",)
    hf_names: ClassVar = {
        **deepseek2.Model.hf_names,
        "blk.{}.attn_kv_b": "model.layers.{}.self_attn.kv_b_proj",
    }

    def mixer(self, c: Config) -> deepseek2.Attention:
        return deepseek2.Attention(deepseek2.Config.model_construct(**dict(c)), self.rope_freqs)
