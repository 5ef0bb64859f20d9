"""The first Ling and Ring: DeepSeekMoE under other names."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from llamaloom import nn

from . import deepseek


class Config(deepseek.Config):
    hf_requires: ClassVar[Mapping[str, tuple[Any, ...]]] = {"hidden_act": ("silu",)}

    shared_experts: int = nn.key("expert_shared_count", hf="num_shared_experts", ge=0)
    unit_output: bool = nn.key("unit_output", hf="norm_head", default=False, exclude=True)
    """Whether conversion gives each column of the output's matrix the length 1."""


def _projection(which: int) -> nn.Source:
    def part(values: nn.Values, c: Config) -> nn.Values:
        return np.split(values, np.cumsum([c.heads, c.kv_heads]) * c.head_size)[which]

    return nn.Source("query_key_value", part)


class Model(deepseek.Model):
    config_type = Config
    hf_classes = ("BailingMoeForCausalLM",)
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "token_embd": "model.word_embeddings",
        **nn.by_layer(
            "model.layers.{}.attention.",
            attn_q=_projection(0),
            attn_k=_projection(1),
            attn_v=_projection(2),
            attn_output="dense",
        ),
    }

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        if name == "output.weight" and self.config.unit_output:
            return np.asarray(values / (np.linalg.norm(values, axis=0) + 1e-7), np.float32)
        return super().from_hf(name, values)
