"""Jina Embeddings 3: XLM-RoBERTa with RoPE. Its tasks are LoRA adapters."""

from collections.abc import Callable
from typing import Any, ClassVar

from llamaloom import nn

from . import _encoder, nomic_bert


class Config(_encoder.Config):
    hf_defaults: ClassVar = {"rope_theta": 2e4}
    hf_requires: ClassVar = {"hidden_act": ("gelu",)}


class Model(nomic_bert.Model):
    config_type = Config
    hf_classes = ("JinaEmbeddingsV3Model",)
    hf_names: ClassVar = {
        **nomic_bert.Model.hf_names,
        **nn.by_layer(
            "encoder.layers.{}.",
            attn_qkv="mixer.Wqkv",
            attn_output="mixer.out_proj",
            ffn_up="mlp.fc1",
        ),
    }

    def mlp(self, c: Any) -> Callable[[nn.Tensor], nn.Tensor]:
        return nn.MLP(c, nn.gelu)

    def usual_hf_name(self, stored: str) -> str | None:
        return None if stored.startswith("pooler.") else stored
