"""GLM-5: DeepSeek V3.2's attention. From 5.2 on, most layers share an earlier one's selection."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn

from . import deepseek32


class Config(deepseek32.Config):
    hf_requires: ClassVar = {**deepseek32.Config.hf_requires, "indexer_rope_interleave": (True,)}

    indexed: list[bool] = nn.key("attention.indexer.types", default=[])
    """Which layers have an indexer of their own. One for multi-token prediction always has."""

    @model_validator(mode="after")
    def _check_indexers(self) -> "Config":
        blocks = self.layers - self.draft_layers
        self.indexed = self.indexed[:blocks] or list(map(self.usually_indexed, range(blocks)))
        attending = (n for n, c in enumerate(self.each_layer()) if c.kv_heads)
        if len(self.indexed) < blocks or not self.indexed[next(attending, 0)]:
            raise ValueError("each layer needs an indexer type, and the first to attend an indexer")
        return self

    def usually_indexed(self, layer: int) -> bool:
        """Early files of GLM-5.2 do not say, and are known by their context."""
        return self.context_length < 1 << 20 or max(layer - 2, 0) % 4 == 0

    @property
    def shares(self) -> bool:
        return self.layer < len(self.indexed) and not self.indexed[self.layer]

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        period = max(hf_config.get("index_topk_freq") or 1, 1)
        start, layers = hf_config.get("index_skip_topk_offset", 2), hf_config["num_hidden_layers"]
        kinds = hf_config.get("indexer_types") or hf_config.get("index_topk_pattern")
        kinds = kinds or ["S" if max(n - start + 1, 0) % period else "F" for n in range(layers)]
        return super().hf_settings(hf_config) | {"indexed": [k in ("F", "full") for k in kinds]}

    @classmethod
    def from_hf_with_mtp(cls, hf_config: Mapping[str, Any]) -> "Config":
        config = super().from_hf_with_mtp(hf_config)
        return config.model_copy(update={"indexed": config.indexed[:-1]})


class Model(deepseek32.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("GlmMoeDsaForCausalLM",)
    _latest: tuple[deepseek32.Indexer]

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.spare += tuple(f"blk.{n}.indexer" for n, own in enumerate(c.indexed) if not own)

    def attention(self, c: Config, gain: float) -> deepseek32.Attention:
        if not c.shares:
            self._latest = (deepseek32.Indexer(c, self.rope_freqs),)
        return deepseek32.Attention(c, self.rope_freqs, gain, *self._latest, shared=c.shares)
