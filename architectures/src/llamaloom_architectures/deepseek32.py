"""DeepSeek V3.2: V3, whose attention sees only the tokens that a lightning indexer selects."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from llamaloom import nn

from . import deepseek2


class Config(deepseek2.Config):
    query_rank: int = nn.key("attention.q_lora_rank", hf="q_lora_rank", gt=0, le=1 << 16)
    full_head_size: int = nn.key("attention.key_length_mla", gt=0, le=4096)
    index_heads: int = nn.key("attention.indexer.head_count", hf="index_n_heads", gt=0, le=4096)
    index_size: int = nn.key("attention.indexer.key_length", hf="index_head_dim", gt=0, le=4096)
    top: int = nn.key("attention.indexer.top_k", hf="index_topk", gt=0, lt=1 << 31)


class Indexer(nn.Module):
    latest: nn.Tensor
    """Its selection in the forward pass at hand, for the later layers that share it."""

    def __init__(
        self, c: Config, rope: nn.Rope | None, *, block: int = 1, epsilon: float = 1e-6
    ) -> None:
        self.attn_q_b = nn.Linear(c.query_rank, c.index_heads * c.index_size)
        self.attn_k = nn.Linear(c.width, c.index_size)
        self.k_norm, self.proj = (
            nn.LayerNorm(c.index_size, epsilon),
            nn.Linear(c.width, c.index_heads),
        )
        self.select = nn.Indexer(c.index_heads, c.index_size, top=c.top // block, block=block)
        self._rope = (rope,)

    def __call__(
        self,
        x: nn.Tensor,
        low_q: nn.Tensor,
        positions: nn.Tensor,
        pool: Callable[[nn.Tensor], nn.Tensor] = lambda k: k,
    ) -> nn.Tensor:
        [rope], (k, weights) = self._rope, nn.project(x, self.attn_k, self.proj)
        q, k = self.attn_q_b(low_q), pool(self.k_norm(k))
        q, k = (one.split_heads(self.select.head_size) for one in (q, k))
        if rope:
            q, k = rope(q, positions), rope(k, positions)
        self.latest = self.select(q, k, weights)
        return self.latest


class Attention(deepseek2.Attention):
    """If the indexer is `shared`, it is an earlier layer's."""

    def __init__(
        self, c: Config, rope: nn.Rope | None, gain: float, indexer: Indexer, *, shared: bool
    ) -> None:
        super().__init__(c, rope, gain)
        self.indexer, self._source = None if shared else indexer, (indexer,)
        self.attention: nn.SparseAttention = nn.SparseAttention(
            c.heads, 1, c.head_size, value_size=c.rank, scale=self.attention.scale, latent=True
        )

    def attend(self, q: nn.Tensor, k: nn.Tensor, *inputs: Any) -> nn.Tensor:
        among = self.indexer(*inputs) if self.indexer else self._source[0].latest
        return self.attention(q, k, among=among)


class Model(deepseek2.Model):
    config_type: ClassVar[type[Any]] = Config
    hf_classes: ClassVar[tuple[str, ...]] = ("DeepseekV32ForCausalLM",)
    hf_names: ClassVar = {
        **deepseek2.Model.hf_names,
        **nn.by_layer(
            "model.layers.{}.self_attn.indexer.",
            ours="blk.{}.indexer.",
            attn_q_b="wq_b",
            attn_k="wk",
            k_norm="k_norm",
            proj="weights_proj",
        ),
    }

    def block(self, c: Any) -> nn.Block:
        gain = 1 + c.yarn_slope * math.log(self.rope_freqs.stretch)
        return nn.Block(c, self.attention(c, gain), nn.feed_forward(c))

    def attention(self, c: Any, gain: float) -> Attention:
        halves = copy.copy(self.rope_freqs)
        halves.interleaved, halves.weight = False, None
        return Attention(c, self.rope_freqs, gain, Indexer(c, halves), shared=False)
