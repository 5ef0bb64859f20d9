"""MiniMax M3's text side: each group of heads attends to the blocks that its index head selects."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import model_validator

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_ATTENTION = "model.layers.{}.self_attn."
_GATE = functools.partial(nn.clamped_gate, slope=1.702, limit=7.0)


def _index_key(gguf: str, *hf: str, least: int = 1) -> Any:
    return nn.key(f"attention.indexer.{gguf}", hf=hf, ge=least, le=1 << 16)


class Config(nn.MixtureConfig):
    hf_requires: ClassVar = {
        "swiglu_alpha": (1.702,),
        "swiglu_limit": (7.0,),
        "use_gemma_norm": (True,),
        "scoring_func": ("sigmoid",),
    }

    index_heads: int = _index_key("head_count", "sparse_num_index_heads", "index_n_heads")
    index_size: int = _index_key("key_length", "sparse_index_dim", "index_head_dim")
    top: int = _index_key("top_k", "sparse_topk_blocks", "index_topk_blocks")
    block: int = _index_key("block_size", "sparse_block_size", "index_block_size")
    local: int = _index_key("local_blocks", "sparse_local_block", "index_local_blocks", least=0)
    indexed: list[bool] = nn.key("attention.indexer.types", default=[])

    @model_validator(mode="after")
    def _check_indexers(self) -> "Config":
        self.indexed = self.indexed or [n >= self.dense_layers for n in range(self.layers)]
        if len(self.indexed) != self.layers:
            raise ValueError(f"the indexers' types are not for {self.layers} layers")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        sparse, width = (
            hf_config.get("sparse_attention_config") or {},
            hf_config["intermediate_size"],
        )
        given = super().hf_settings({**hf_config, **sparse})
        if given.pop("shared_width", width) != width:
            raise UnsupportedError("A shared expert of another width is not supported.")
        indexed = [kind != "full_attention" for kind in hf_config.get("layer_types") or ()]
        indexed = indexed or sparse.get("sparse_attention_freq", [False] * given["layers"])
        widths = {"hidden_width": hf_config["dense_intermediate_size"], "expert_width": width}
        return (
            given
            | widths
            | {"indexed": indexed, "shared_experts": 1, "gating": 2, "normalize": True}
        )


class Indexer(nn.Module):
    def __init__(self, c: Config) -> None:
        size = c.index_size
        self.q_proj, self.q_norm = nn.Linear(c.width, c.index_heads * size), c.norm(size)
        self.k_proj, self.k_norm = nn.Linear(c.width, size), c.norm(size)
        self.select = nn.BlockIndexer(c.index_heads, size, top=c.top, block=c.block, local=c.local)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor, rope: nn.Rope) -> nn.Tensor:
        q, k = (
            y.split_heads(self.select.head_size) for y in nn.project(x, self.q_proj, self.k_proj)
        )
        return self.select(rope(self.q_norm(q), positions), rope(self.k_norm(k), positions))


class Attention(nn.SelfAttention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope, normed=True)
        self.indexer, self._index_rope = Indexer(c), (rope,)
        self.attention: nn.SparseAttention = nn.SparseAttention(c.heads, c.kv_heads, c.head_size)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        projected = nn.project(x, self.attn_q, self.attn_k, self.attn_v)
        q, k, v = (one.split_heads(self.attention.head_size) for one in projected)
        q, k = self.rotate(*self.normalize(q, k), positions)
        among = self.indexer(x, positions, *self._index_rope)
        return self.attn_output(self.attention(q, k, v, among=among))


def _halves(ours: str, prefix: str, apart: tuple[str, str], fused: str) -> dict[str, Any]:
    return {
        ours.format(part): (prefix + apart[n], nn.half(prefix + fused, n))
        for n, part in enumerate(("gate", "up"))
    }


class Model(nn.Decoder):
    config_type = Config
    hf_classes = (
        *("MiniMaxM3SparseForCausalLM", "MiniMaxM3SparseForConditionalGeneration"),
        "MiniMaxM3VLForCausalLM",
    )
    hf_names: ClassVar = {
        **nn.DECODER_NAMES,
        **{
            f"blk.{{}}.indexer.{name}": (f"{_ATTENTION}index_{name}", f"{_ATTENTION}indexer.{name}")
            for name in ("q_proj", "k_proj", "q_norm", "k_norm")
        },
        **nn.by_layer(
            "model.layers.{}.mlp.",
            **_halves("ffn_{}", "", ("gate_proj", "up_proj"), "gate_up_proj"),
            **_halves("ffn_{}_shexp", "shared_experts.", ("gate_proj", "up_proj"), "gate_up_proj"),
            **_halves(
                "ffn_{}_exps__weight",
                "experts.",
                ("{expert}.w1.weight", "{expert}.w3.weight"),
                "gate_up_proj",
            ),
            ffn_down_exps__weight=("experts.{expert}.w2.weight", "experts.down_proj"),
            exp_probs_b__bias=("e_score_correction_bias", "gate.e_score_correction_bias"),
        ),
    }

    def block(self, c: Config) -> nn.Block:
        rope, sparse = self.rope_freqs, c.indexed[c.layer]
        mixer = Attention(c, rope) if sparse else nn.SelfAttention(c, rope, normed=True)
        return nn.Block(c, mixer, nn.feed_forward(c, _GATE, _GATE))

    def usual_hf_name(self, stored: str) -> str | None:
        name = super().usual_hf_name(stored.replace(".block_sparse_moe.", ".mlp."))
        return None if stored.startswith("patch_merge_mlp.") else name

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if name.endswith("_norm.weight") else values
