"""Mistral Small 4: DeepSeek's blocks, with a softmax router and queries that grow."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import deepseek2


class Config(deepseek2.Config):
    counted_in_group, large_activations = 2, True
    hf_defaults: ClassVar = {"norm_topk_prob": True}

    growth: float = nn.key("attention.temperature_scale", default=0.1, ge=0)
    """llama.cpp's converter leaves it out, so the default is the published model's."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        return {"growth": 0.0} | super().hf_settings(hf_config) | {"gating": 1}


class Model(deepseek2.Model):
    config_type = Config
    hf_classes = ("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration")

    @classmethod
    def converts(cls, hf_config: Mapping[str, Any]) -> bool:
        return "kv_lora_rank" in hf_config
