"""BERT, RoBERTa and XLM-RoBERTa: encoders for embeddings, and with a classifier for reranking."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from llamaloom import nn

from . import _encoder


class Config(_encoder.Config):
    hf_defaults: ClassVar = {"layer_norm_eps": 1e-12, "pad_token_id": 1}
    hf_requires: ClassVar = {
        "hidden_act": ("gelu",),
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
    }

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        given = super().hf_settings(hf_config)
        if "Roberta" in hf_config["architectures"][0]:  # Its positions start after the padding's.
            given["context_length"] -= hf_config["pad_token_id"] + 1
        return given


class Classifier(nn.Linear):
    """Its own weights are the pooler's, which llama.cpp's converter leaves out."""

    optional = True

    def __init__(self, c: Config) -> None:
        super().__init__(c.width, c.width)
        self.weight.optional = True
        self.output = nn.Linear(c.width, len(c.labels) or 1)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.output(nn.tanh(nn.project(x, self)[0]) if self.weight else x)


class Model(_encoder.Model):
    config_type = Config
    hf_classes = tuple(
        family + head
        for family in ("Bert", "Roberta", "XLMRoberta")
        for head in ("Model", "ForMaskedLM", "ForSequenceClassification")
    )
    hf_names: ClassVar = {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": nn.Source(
            "embeddings.position_embeddings", lambda rows, c: rows[-c.context_length :]
        ),
        "token_embd_norm": "embeddings.LayerNorm",
        **nn.by_layer(
            "encoder.layer.{}.",
            attn_q="attention.self.query",
            attn_k="attention.self.key",
            attn_v="attention.self.value",
            attn_output="attention.output.dense",
            attn_output_norm="attention.output.LayerNorm",
            ffn_up="intermediate.dense",
            ffn_down="output.dense",
            layer_output_norm="output.LayerNorm",
        ),
        "cls": ("pooler.dense", "classifier.dense"),
        "cls.output": ("classifier", "classifier.out_proj"),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.position_embd = nn.Embedding(c.context_length, c.width, exact=True)
        self.blk = [
            nn.PostNormBlock(c, nn.SelfAttention(c, None), nn.MLP(c, nn.gelu))
            for _ in range(c.layers)
        ]
        self.cls = Classifier(c)
        self.pair_separators = 2 if c.segments == 1 else 1

    def __call__(self, batch: nn.Inputs) -> nn.Encoding:
        x = self.read(self.token_embd(batch.tokens) + self.position_embd(batch.positions), batch)
        return nn.Encoding(x, self.cls(x) if self.cls else None)

    def usual_hf_name(self, stored: str) -> str | None:
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored))
        name = name.removeprefix("bert.").removeprefix("roberta.")
        pools = self.config.labels and stored.startswith("bert.")
        return (
            None
            if name.startswith(("cls.", "lm_head.")) or (name.startswith("pooler.") and not pools)
            else name
        )
