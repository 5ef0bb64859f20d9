"""Qwen3, which normalizes each head's queries and keys. It also embeds, and reranks."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from llamaloom import nn

_ANSWERS = ["yes", "no"]
# The prompt that the rerankers were trained on.
_RERANK = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that "
    "answer the query\n<Query>: {query}\n<Document>: {document}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


class Config(nn.DecoderConfig):
    labels: list[str] = nn.key("classifier.output_labels", default=[])
    label_tokens: list[int] = Field([], exclude=True)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        ranks = "reranker" in hf_config["_name_or_path"].lower()  # Nothing else tells it.
        return super().hf_settings(hf_config) | (
            {"labels": _ANSWERS, "pooling": 4} if ranks else {}
        )


class Classifier(nn.Module):
    def __init__(self, c: Config) -> None:
        self.output = nn.Linear(c.width, len(c.labels))


class Model(nn.Decoder):
    config_type = Config
    hf_classes = ("Qwen3ForCausalLM", "Qwen3Model")
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        "cls.output.weight": tuple(
            nn.Source(name, lambda rows, c: rows[c.label_tokens])
            for name in ("lm_head.weight", "model.embed_tokens.weight")
        ),
    }

    def begin(self, c: Config) -> None:
        super().begin(c)
        self.cls = Classifier(c) if c.labels else None

    def block(self, c: Config) -> nn.Block:
        return nn.Block(c, nn.SelfAttention(c, self.rope_freqs, normed=True), nn.GatedMLP(c))

    def finish(self, x: nn.Tensor) -> nn.Tensor | nn.Encoding:
        if not self.cls:
            return self.logits(x)
        x = self.output_norm(x)
        return nn.Encoding(x, nn.softmax(self.cls.output(x)))

    def prepare_conversion(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        c = self.config
        c.label_tokens = [metadata["tokenizer.ggml.tokens"].index(label) for label in c.labels]
        return {"tokenizer.chat_template.rerank": _RERANK} if c.labels else {}
