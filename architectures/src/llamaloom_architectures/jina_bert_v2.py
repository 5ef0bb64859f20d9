"""Jina Embeddings 2: BERT with ALiBi and a gated MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _encoder, bert


class Config(_encoder.Config):
    hf_requires: ClassVar = {"feed_forward_type": ("geglu",), "position_embedding_type": ("alibi",)}

    fused: bool = nn.key("fused", default=True, exclude=True)
    """Whether `ffn_up` holds the gate too. Older files have the two apart."""

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        return {"fused": "blk.0.ffn_gate.weight" not in shapes}


class Model(_encoder.Model):
    config_type = Config
    hf_classes = ("JinaBertModel", "JinaBertForMaskedLM")
    hf_names: ClassVar = {
        **bert.Model.hf_names,
        **nn.by_layer(
            "encoder.layer.{}.mlp.",
            ffn_up="gated_layers",
            ffn_down="wo",
            layer_output_norm="layernorm",
        ),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        mlp = nn.FusedMLP if c.fused else nn.GatedMLP
        self.blk = [
            nn.PostNormBlock(c, nn.SelfAttention(c, None, alibi=8.0), mlp(c, "gelu"))
            for _ in range(c.layers)
        ]

    def __call__(self, batch: nn.Inputs) -> nn.Encoding:
        return nn.Encoding(self.read(self.token_embd(batch.tokens), batch))

    def usual_hf_name(self, stored: str) -> str | None:
        name = stored.removeprefix("bert.")
        return None if name.startswith(("cls.", "pooler.")) else name
