"""BERT: an encoder for embeddings, and with a classifier for reranking."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_RANK = 4


class Config(nn.Config):
    hidden_width: int = nn.key("feed_forward_length", hf="intermediate_size", gt=0, le=1 << 24)
    epsilon: float = nn.key("attention.layer_norm_epsilon", hf="layer_norm_eps", ge=0, le=1)
    heads: int = nn.key("attention.head_count", hf="num_attention_heads", gt=0)
    causal: bool = nn.key("attention.causal", default=False)
    segments: int = nn.key("tokenizer.ggml.token_type_count", hf="type_vocab_size", default=2, gt=0)
    labels: list[str] = nn.key("classifier.output_labels", default=[])

    @model_validator(mode="after")
    def _check_heads(self) -> "Config":
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads cannot share a width of {self.width}")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        usual = {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
        for name, value in usual.items():
            if hf_config.get(name, value) != value:
                raise UnsupportedError(f"{name} {hf_config[name]!r} is not supported.")
        settings: dict[str, Any] = {"epsilon": 1e-12, "segments": 2, "causal": False}
        if "BertForSequenceClassification" in hf_config["architectures"]:
            labels = hf_config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            settings |= {"labels": [labels[n] for n in sorted(labels, key=int)], "pooling": _RANK}
        return settings | super().hf_settings(hf_config)


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self.head_size = c.width // c.heads
        self.attn_q = nn.Linear(c.width, c.width)
        self.attn_k = nn.Linear(c.width, c.width)
        self.attn_v = nn.Linear(c.width, c.width)
        self.attention = nn.Attention(c.heads, c.heads, self.head_size, causal=c.causal)
        self.attn_output = nn.Linear(c.width, c.width)
        self.attn_output_norm = nn.LayerNorm(c.width, c.epsilon)
        self.ffn_up = nn.Linear(c.width, c.hidden_width)
        self.ffn_down = nn.Linear(c.hidden_width, c.width)
        self.layer_output_norm = nn.LayerNorm(c.width, c.epsilon)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        qkv = nn.project(x, self.attn_q, self.attn_k, self.attn_v)
        mixed = self.attention(*(part.split_heads(self.head_size) for part in qkv))
        x = self.attn_output_norm(x + self.attn_output(mixed))
        return self.layer_output_norm(x + self.ffn_down(nn.gelu(self.ffn_up(x))))


class Classifier(nn.Linear):
    """Its own weights are the pooler's, which llama.cpp's converter leaves out."""

    optional = True

    def __init__(self, c: Config) -> None:
        super().__init__(c.width, c.width)
        self.weight.optional = True
        self.output = nn.Linear(c.width, len(c.labels) or 1)

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return self.output(nn.tanh(nn.project(x, self)[0]) if self.weight else x)


class Model(nn.Model):
    config_type = Config
    hf_classes = ("BertModel", "BertForMaskedLM", "BertForSequenceClassification")
    hf_names: ClassVar[Mapping[str, str]] = {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "blk.{}.attn_q": "encoder.layer.{}.attention.self.query",
        "blk.{}.attn_k": "encoder.layer.{}.attention.self.key",
        "blk.{}.attn_v": "encoder.layer.{}.attention.self.value",
        "blk.{}.attn_output": "encoder.layer.{}.attention.output.dense",
        "blk.{}.attn_output_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "blk.{}.ffn_up": "encoder.layer.{}.intermediate.dense",
        "blk.{}.ffn_down": "encoder.layer.{}.output.dense",
        "blk.{}.layer_output_norm": "encoder.layer.{}.output.LayerNorm",
        "cls": "pooler.dense",
        "cls.output": "classifier",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.token_types = nn.optional(nn.Embedding(c.segments, c.width, exact=True))
        self.position_embd = nn.Embedding(c.context_length, c.width, exact=True)
        self.token_embd_norm = nn.LayerNorm(c.width, c.epsilon)
        self.blk = [Block(c) for _ in range(c.layers)]
        self.cls = Classifier(c)

    def __call__(self, batch: nn.Inputs) -> nn.Encoding:
        x = self.token_embd(batch.tokens) + self.position_embd(batch.positions)
        x = self.token_embd_norm(x + self.token_types(batch.segments) if self.token_types else x)
        for block in self.blk:
            x = block(x)
        return nn.Encoding(x, self.cls(x) if self.cls else None)

    def usual_hf_name(self, stored: str) -> str | None:
        name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", stored))
        name = name.removeprefix("bert.")
        idle = name.startswith("cls.") or (name.startswith("pooler.") and not self.config.labels)
        return None if idle else name
