"""StarCoder: GPT-2, usually with one key-value head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import gpt2


class Config(gpt2.Config):
    # GGUF cannot tell the exact GELU from its approximation, which is within 0.0005 of it.
    hf_requires: ClassVar = {
        **gpt2.Config.hf_requires,
        "activation_function": ("gelu", "gelu_new", "gelu_pytorch_tanh"),
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        return given | {"kv_heads": 1 if hf_config.get("multi_query", True) else given["heads"]}


class Model(gpt2.Model):
    config_type = Config
    hf_classes = ("GPTBigCodeForCausalLM",)
    hf_names: ClassVar = {**gpt2.names(str), "blk.{}.attn_qkv": nn.grouped_qkv("h.{}.attn.c_attn")}
