"""What the encoders share."""

from collections.abc import Mapping
from typing import Any

from llamaloom import nn

_RANK = 4


class Config(nn.LayerNormConfig):
    causal: bool = nn.key("attention.causal", default=False)
    segments: int = nn.key("tokenizer.ggml.token_type_count", hf="type_vocab_size", default=2, gt=0)
    labels: list[str] = nn.key("classifier.output_labels", default=[])

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {"segments": 2, "causal": False}
        if any(name.endswith("ForSequenceClassification") for name in hf_config["architectures"]):
            labels = hf_config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
            settings |= {"labels": [labels[n] for n in sorted(labels, key=int)], "pooling": _RANK}
        return settings | super().hf_settings(hf_config)


class Model(nn.Model):
    blk: list[Any]

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.token_embd = nn.Embedding(c.vocab_size, c.width)
        self.token_types = nn.optional(nn.Embedding(c.segments, c.width, exact=True))
        self.token_embd_norm = c.norm()

    def read(self, x: nn.Tensor, batch: nn.Inputs) -> nn.Tensor:
        """From the tokens' embeddings through all blocks."""
        x = self.token_embd_norm(x + self.token_types(batch.segments) if self.token_types else x)
        for block in self.blk:
            x = block(x, batch.positions)
        return x
