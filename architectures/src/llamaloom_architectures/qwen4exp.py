"""Qwen4-Exp's text side: Qwen3.5 with gated residual streams, sparse attention and n-grams."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from llamaloom import nn
from llamaloom.errors import UnsupportedError

from . import _delta, _ngrams, qwen35


class Config(_ngrams.Config, _delta.Config):
    hf_defaults: ClassVar = {
        "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20_000_000, "seed": 1234,
        "make_ngram_vocab_size_divisible_by": 128, "ple_conv_kernel_size": 4, "hc_count": 4,
        "hc_lowrank": 320, "partial_rotary_factor": 1.0,
    }  # fmt: skip

    streams: int = nn.key("hyper_connection.count", hf="hc_count", gt=1, le=64)
    rank: int = nn.key("hyper_connection.low_rank", hf="hc_lowrank", gt=0)
    index_heads: int = nn.key("attention.indexer.head_count", hf="indexer_n_heads", gt=0)
    index_size: int = nn.key("attention.indexer.key_length", hf="indexer_head_dim", gt=0, le=4096)
    budget: int = nn.key("attention.indexer.top_k", hf="indexer_budget", gt=0, lt=1 << 24)
    ratios: list[Annotated[int, Field(ge=0, le=1024)]] = nn.key(
        "attention.compress_ratios", default=[]
    )
    """For each layer, the tokens in a block that the indexer selects. With 0 it sees them all."""

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        if (gate := hf_config.get("output_gate_type") or "silu") != "sigmoid":
            raise UnsupportedError(f"output_gate_type {gate!r} is not supported.")
        kinds = [kind.replace("indexed", "full") for kind in hf_config["layer_types"]]
        ratios = [hf_config["indexer_compress_ratio"] * (one == "full_attention") for one in kinds]
        return super().hf_settings({**hf_config, "layer_types": kinds}) | {"ratios": ratios}


class Residual(nn.Module):
    """A branch reads each value of the normed streams through a gate, and writes to each stream."""

    flat = True

    def __init__(self, c: Config, name: str, *, last: bool = False) -> None:
        wide = c.streams * c.width
        self._norm = (_ngrams.StreamNorm(c),)  # A tuple is no part of the tree of modules.
        inject = [] if last else [nn.Linear(wide, c.streams)]
        self._parts = nn.Linear(c.rank, wide), nn.Linear(wide, c.rank), *inject
        parts = (*self._norm, *self._parts)
        for suffix, part in zip(("norm", "up", "down", "inject"), parts, strict=False):
            setattr(self, f"{name}_{suffix}", part)
        if not last:
            setattr(self, f"{name}_down_inject", nn.Stacked(*self._parts[1:]))

    def __call__(self, streams: nn.Tensor, branch: Callable[[nn.Tensor], nn.Tensor]) -> nn.Tensor:
        x, shares = self.read(streams)
        return streams + branch(x)[:, None] * (2 * nn.sigmoid(shares))[..., None]

    def read(self, streams: nn.Tensor) -> tuple[nn.Tensor, ...]:
        (up, *downs), (_, count, width), normed = self._parts, streams.shape, self._norm[0](streams)
        low, *shares = (one / count for one in nn.project(normed.join_heads(), *downs))
        gates = nn.sigmoid(up(nn.silu(low))).split_heads(width)
        return nn.read_streams(normed, gates) / count, *shares


class Indexer(nn.Module):
    """A block's key is the mean of its tokens' keys, at the position of the first."""

    def __init__(self, c: Config, rope: nn.Rope) -> None:
        size, block = c.index_size, c.ratios[c.layer]
        self.q_proj, self.q_norm = nn.Linear(c.width, c.index_heads * size), c.norm(size)
        self.k_proj, self.k_norm = nn.Linear(c.width, size), c.norm(size)
        self.pool, self.turn = nn.BlockPooling(size, block), nn.LaggedRope(rope, block - 1)
        self.select = nn.Indexer(c.index_heads, size, top=c.budget // block, block=block)
        self._rope = (rope,)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        q, k = nn.project(x, self.q_proj, self.k_proj)
        q = self._rope[0](self.q_norm(q.split_heads(k.shape[1])), positions)
        return self.select(q, self.turn(self.k_norm(self.pool(k, positions))[:, None], positions))


class Attention(_delta.Attention):
    def __init__(self, c: Config, rope: nn.Rope) -> None:
        super().__init__(c, rope, normed=True)
        self.indexer = Indexer(c, rope)
        self.attention: nn.SparseAttention = nn.SparseAttention(c.heads, c.kv_heads, c.head_size)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        size, (q, k, v) = (
            self.attention.head_size,
            nn.project(x, self.attn_q, self.attn_k, self.attn_v),
        )
        q, gate = q.split_heads(2 * size).split(size, size)
        q, k = self.rotate(*self.normalize(q, k.split_heads(size)), positions)
        mixed = self.attention(q, k, v.split_heads(size), among=self.indexer(x, positions))
        return self.attn_output(mixed * nn.sigmoid(gate.join_heads()))


class Delta(qwen35.Delta):
    def gated(self, gate: nn.Tensor, x: nn.Tensor) -> nn.Tensor:
        return nn.sigmoid(gate) * x


class Block(nn.Module):
    def __init__(self, c: Config, mixer: Callable[[nn.Tensor, nn.Tensor], nn.Tensor]) -> None:
        self.ple = _ngrams.Injection(c) if c.layer in c.ngram_layers else None
        self.hc_attn, self.mixer = Residual(c, "hc_attn"), mixer
        self.hc_ffn, self.mlp = Residual(c, "hc_ffn"), nn.feed_forward(c)

    def __call__(self, streams: nn.Tensor, positions: nn.Tensor, ngrams: Any) -> nn.Tensor:
        streams = streams + self.ple(streams, ngrams) if self.ple else streams
        return self.hc_ffn(self.hc_attn(streams, lambda x: self.mixer(x, positions)), self.mlp)


class MTP(nn.MTP):
    """It can have no state to pool keys in, so it sees every token. Its indexer still converts."""

    def __init__(self, model: "Model", c: Config) -> None:
        mixer: Any = _delta.Attention(c, model.rope_freqs, normed=True)
        if any(c.ratios[c.layer : c.layer + 1]):
            mixer.indexer = Indexer(c, model.rope_freqs)
            del mixer.indexer.pool, mixer.indexer.turn, mixer.indexer.select
        super().__init__(model, c, Block(c, mixer), normed=False)
        self._last = (Residual(c, "hc_head", last=True),)
        vars(self.nextn).update(hnorm=_ngrams.StreamNorm(c), hc_head=self._last[0])

    def mix(self, x: nn.Tensor, batch: nn.Inputs) -> nn.Tensor:
        return self.block(x, batch.positions, None)

    def finish(self, x: nn.Tensor) -> nn.Tensor:
        return self._last[0].read(x)[0]


def _residual_names(ours: str, theirs: str) -> nn.Names:
    parts = {"norm": "hc_norm", "inject": "block_inject_weight"}
    parts |= {"down": "input_mix_weight_down", "up": "input_mix_weight_up"}
    return {f"{ours}_{part}": f"model.{theirs}.{name}" for part, name in parts.items()}


_QK = "self_attn.indexer.index_qk_proj.weight"


class Model(qwen35.Model):
    config_type = Config
    hf_classes = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    hf_names: ClassVar = {
        **qwen35.Model.hf_names,
        **_residual_names("blk.{}.hc_attn", "layers.{}.attn_hyper_connection"),
        **_residual_names("blk.{}.hc_ffn", "layers.{}.mlp_hyper_connection"),
        **_residual_names("output_hc", "hyper_connection_mixer"),
        **_residual_names("blk.{}.nextn.hc_head", "layers.{}.hyper_connection_mixer"),
        "per_layer_token_embd.weight": (
            "ngram_embedding.shard_{shard}.weight",
            "ngram_embedding.weight",
        ),
        **nn.by_layer(
            "model.layers.{}.",
            indexer__q_proj__weight=nn.Source(_QK, lambda rows, c: rows[: -c.index_size]),
            indexer__k_proj__weight=nn.Source(_QK, lambda rows, c: rows[-c.index_size :]),
            indexer__q_norm="self_attn.indexer.q_layernorm",
            indexer__k_norm="self_attn.indexer.k_layernorm",
            nextn__eh_proj=nn.Source("fc_{shard}", lambda halves, _: np.concatenate(halves, 1)),
            ple_key="ple.key_proj",
            ple_value="ple.value_proj",
            ple_norm_key="ple.norm_key",
            ple_norm_query="ple.norm_query",
            ple_norm_conv="ple.norm_conv",
            ple_conv1d="ple.conv1d",
        ),
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        del self.output_norm
        self.output_hc = Residual(c, "output_hc", last=True)
        self.spare += tuple(
            f"blk.{n}.indexer." for n in range(c.layers) if not any(c.ratios[n : n + 1])
        )

    def begin(self, c: Any) -> None:
        super().begin(c)
        self.per_layer_token_embd = c.table() if c.ngram_layers else None

    def block(self, c: Any) -> Any:
        if c.recurrent[c.layer] if c.recurrent else (c.layer + 1) % c.interval:
            return Block(c, Delta(c))
        if any(c.ratios[c.layer : c.layer + 1]):
            return Block(c, Attention(c, self.rope_freqs))
        return Block(c, _delta.Attention(c, self.rope_freqs, normed=True))

    def mtp(self, c: Any) -> MTP:
        return MTP(self, c)

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        table, streams = self.per_layer_token_embd, self.embed(batch)[:, None]
        streams, ngrams = streams.repeat_heads(self.config.streams), table and table(batch.tokens)
        for block in self.blk:
            streams = block(streams, batch.positions, ngrams)
        return self.output(self.output_hc.read(streams)[0])

    def usual_hf_name(self, stored: str) -> str | None:
        halves = stored.replace(".fc_embedding.", ".fc_0.").replace(".fc_hidden.", ".fc_1.")
        name = super().usual_hf_name(halves)
        return name and name.rpartition(".ple.ple_embedding.")[2]

    def hf_constants(self) -> Mapping[str, list[int]]:
        c = self.config
        hashes = {"ngram_heads_offsets": c.offsets, "ngram_heads_vocab_sizes": c.primes}
        return hashes | {"layer_multipliers": c.multipliers}

    def from_hf(self, name: str, values: nn.Values) -> nn.Values:
        return values + 1 if ".ple_norm_" in name else super().from_hf(name, values)
