"""DeepSeek V4: hyper-connections, attention to compressed keys, and routing by token id."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from llamaloom import nn
from llamaloom.errors import UnsupportedError

_SPARSE = 4
"""The block of the layers that have an indexer, and whose blocks overlap."""
_CSA, _HCA = "compressed_sparse_attention", "heavily_compressed_attention"


class Config(nn.HyperConfig, nn.ClampedConfig):
    """RoPE's scaling is for the layers that compress, which have a base of their own."""

    harmless_keys = ("embedding_length_out", "attention.sliding_window")  # Every layer has it.
    hf_requires: ClassVar = {
        **nn.DecoderConfig.hf_requires,
        "scoring_func": ("sqrtsoftplus",),
        "norm_topk_prob": (True,),
        "compress_rate_csa": (_SPARSE,),
        "compress_rate_hca": (128,),
    }
    hf_ropes = ("default", "yarn")

    kv_heads: Literal[1] = nn.key("attention.head_count_kv", hf="num_key_value_heads", default=1)
    window: int = nn.key("attention.sliding_window", hf="sliding_window", gt=0, lt=1 << 30)
    gating: Literal[4] = nn.key("expert_gating_func", default=4)  # type: ignore[assignment]
    """The square root of softplus."""
    groups: int = nn.key("expert_group_count", default=1, ge=0, le=1)
    query_rank: int = nn.key("attention.q_lora_rank", hf="q_lora_rank", gt=0)
    output_groups: int = nn.key("attention.output_group_count", hf="o_groups", gt=0)
    output_rank: int = nn.key("attention.output_lora_rank", hf="o_lora_rank", gt=0)
    ratios: list[Annotated[int, Field(ge=0, le=1024)]] = nn.key("attention.compress_ratios")
    compress_base: float = nn.key("attention.compress_rope_freq_base", gt=1, le=1e30)
    index_heads: int = nn.key("attention.indexer.head_count", hf="index_n_heads", gt=0)
    index_size: int = nn.key("attention.indexer.key_length", hf="index_head_dim", gt=0, le=4096)
    index_top: int = nn.key("attention.indexer.top_k", hf="index_topk", gt=0, lt=1 << 24)
    hash_layers: int = nn.key("hash_layer_count", ge=0)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        get, layers = hf_config.get, hf_config["num_hidden_layers"]
        rates = {_CSA: _SPARSE, _HCA: 128, "sliding_attention": 0} | (get("compress_rates") or {})
        if rates[_CSA] != _SPARSE or rates[_HCA] == _SPARSE:
            raise UnsupportedError(f"compress_rates {get('compress_rates')} is not supported.")
        mlps = get("mlp_layer_types") or ["hash_moe"] * get("num_hash_layers", 3)
        if "hash_moe" in mlps[(hashed := mlps.count("hash_moe")) :]:
            raise UnsupportedError("Layers that are routed by token must come first.")
        main, rope = cls._hf_ropes(hf_config)
        flat = {"rope_scaling": rope, "mlp_layer_types": None}
        ratios = [rates[kind] for kind in get("layer_types") or ()] or hf_config["compress_ratios"]
        settings = {"rope_size": get("qk_rope_head_dim", 64), "gating": 4, "hash_layers": hashed}
        settings |= super().hf_settings({**hf_config, **flat})
        limits = [float(hf_config["swiglu_limit"])] * layers
        return settings | {
            "ratios": ratios[:layers],
            "rope_base": main["rope_theta"],
            "compress_base": rope["rope_theta"],
            "value_size": hf_config["head_dim"],
            "expert_limits": limits,
            "shared_limits": limits,
        }

    @staticmethod
    def _hf_ropes(hf_config: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, Any]]:
        """The RoPE of the layers that do not compress, and of those that do."""
        main, rope = (nn.hf_rope(hf_config, name) for name in ("main", "compress"))
        if "main" not in (hf_config.get("rope_parameters") or ()):
            main = {"rope_type": "default", "rope_theta": hf_config["rope_theta"]}
            rope["rope_theta"] = hf_config["compress_rope_theta"]
        if main["rope_type"] != "default" or rope.pop("attention_factor", 1) != 1:
            raise UnsupportedError("Only the compressed layers may have YaRN, with no factor.")
        return main, rope | {"mscale": None}


def _on_tail(turn: Callable[..., nn.Tensor], size: int, x: nn.Tensor, at: nn.Tensor) -> nn.Tensor:
    """RoPE turns the last values of each head."""
    return nn.join(x[..., :-size], turn(x[..., -size:], at))


class Compressor(nn.Module):
    """Pools each block of tokens into one key, at the position of the first."""

    flat = True

    def __init__(self, c: Config, rope: nn.Rope, size: int, name: str) -> None:
        block = c.ratios[c.layer]
        self.pool = nn.BlockPooling(size, block, overlap=block == _SPARSE)
        self.turn, columns = nn.LaggedRope(rope, block - 1), 2 * size if block == _SPARSE else size
        kv, gate = nn.Linear(c.width, columns), nn.Linear(c.width, columns)
        self._parts, self._size = (kv, gate, nn.Scale(block, columns), c.norm(size)), rope.size
        for suffix, part in zip(("kv", "gate", "ape", "norm"), self._parts, strict=True):
            setattr(self, f"{name}_compressor_{suffix}", part)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        kv, gate, places, norm = self._parts
        values, scores = nn.project(x, kv, gate)
        pooled = norm(self.pool(values, positions, scores, places.weight))
        return _on_tail(self.turn, self._size, pooled[:, None], positions)


class Indexer(nn.Module):
    def __init__(self, c: Config) -> None:
        self.attn_q_b = nn.Linear(c.query_rank, c.index_heads * c.index_size)
        self.proj = nn.Linear(c.width, c.index_heads)
        self.select = nn.Indexer(c.index_heads, c.index_size, top=c.index_top, block=_SPARSE)


class Attention(nn.Module):
    """One key serves all heads, and as their value, so its rotation is undone afterwards."""

    flat = True

    def __init__(self, c: Config, rope: nn.Rope) -> None:
        size, block, groups = c.head_size, c.ratios[c.layer], c.output_groups
        self.attn_q_a, self.attn_q_a_norm = nn.Linear(c.width, c.query_rank), c.norm(c.query_rank)
        self.attn_q_b, self.attn_sinks = nn.Linear(c.query_rank, c.heads * size), nn.Sinks(c.heads)
        self.attn_kv, self.attn_kv_a_norm = nn.Linear(c.width, size), c.norm(size)
        self.compressor = Compressor(c, rope, size, "attn") if block else None
        self.indexer = Indexer(c) if block == _SPARSE else None
        if self.indexer:
            self.index_compressor = Compressor(c, rope, c.index_size, "indexer")
        self.attention: Any = (
            nn.CompressedAttention(c.heads, size, recent=c.window, block=block)
            if block
            else nn.Attention(c.heads, 1, size, window=c.window, latent=True)
        )
        self.attn_output_a = nn.HeadLinear(groups, c.heads * size // groups, c.output_rank)
        self.attn_output_b = nn.Linear(groups * c.output_rank, c.width)
        self._config, self._rope = c, (rope,)

    def __call__(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        c, [rope] = self._config, self._rope
        turn = functools.partial(_on_tail, rope, rope.size, at=positions)
        low, kv = nn.project(x, self.attn_q_a, self.attn_kv)
        low, keys = self.attn_q_a_norm(low), [turn(self.attn_kv_a_norm(kv)[:, None])]
        q = turn(nn.rms_norm(self.attn_q_b(low).split_heads(c.head_size), c.epsilon))
        keys += [self.compressor(x, positions)] if self.compressor else []
        options: dict[str, Any] = {"sinks": self.attn_sinks}
        if index := self.indexer:
            queries, blocks = index.attn_q_b(low), self.index_compressor(x, positions)
            queries = turn(queries.split_heads(c.index_size))
            options["among"] = index.select(queries, blocks, index.proj(x))
        mixed = self.attention(q, *keys, **options).split_heads(c.head_size)
        mixed = _on_tail(self._turn_back, rope.size, mixed, positions)
        grouped = self.attn_output_a(mixed.reshape(x.shape[0], c.output_groups, -1))
        return self.attn_output_b(grouped.join_heads())

    def _turn_back(self, x: nn.Tensor, positions: nn.Tensor) -> nn.Tensor:
        mirror = nn.constant([1, -1] * (x.shape[2] // 2))
        return self._rope[0](x * mirror, positions) * mirror


class Mixture(nn.Mixture):
    def __init__(self, c: Config) -> None:
        super().__init__(c, *c.gates())
        self.ffn_gate_tid2eid = None
        if c.layer < c.hash_layers:
            self.ffn_gate_tid2eid = nn.ExpertTable(c.vocab_size, c.experts, c.experts_used)
            self.exp_probs_b = None

    def __call__(self, x: nn.Tensor, tokens: nn.Tensor) -> nn.Tensor:  # type: ignore[override]
        shares = nn.sqrt(nn.softplus(self.ffn_gate_inp(x)))
        table = self.ffn_gate_tid2eid
        return super().__call__(x, shares * table(tokens) if table else shares)

    def route(self, scores: nn.Tensor) -> tuple[nn.Tensor, nn.Tensor]:
        c = self._config
        chosen = nn.choose(self.exp_probs_b(scores) if self.exp_probs_b else scores, c.experts_used)
        return chosen, nn.pick(scores, chosen, normalize=c.normalize, scale=c.routed_scale or 1)


class MTP(nn.MTP):
    """It comes only in a file of its own, whose `output_hc` is not the model's."""

    def __init__(self, model: "Model", c: Config) -> None:
        super().__init__(model, c, model.block(c), normed=False)
        self.unnumbered: tuple[nn.HyperConnection] = (
            nn.HyperConnection(c, "output_hc", last=True),
        )

    def mix(self, x: nn.Tensor, batch: nn.Inputs) -> nn.Tensor:
        return self.block(x, batch.positions, batch.tokens)

    def finish(self, x: nn.Tensor) -> nn.Tensor:
        return super().finish(self.unnumbered[0].read(x))


def _compressor_names(ours: str, theirs: str) -> dict[str, str]:
    parts = {"kv": "wkv", "gate": "wgate", "norm": "norm", "ape__weight": "ape"}
    return {f"{ours}_compressor_{part}": f"{theirs}.compressor.{parts[part]}" for part in parts}


_HYPER, _MATRICES = ("fn", "base", "scale"), {"gate": "w1", "down": "w2", "up": "w3"}


class Model(nn.Decoder):
    config_type = Config
    runs_mtp = True
    hf_classes = ("DeepseekV4ForCausalLM",)
    hf_names: ClassVar = {
        "token_embd": ("embed", "embed_tokens"),
        **nn.by_layer(
            "layers.{}.",
            attn_norm="attn_norm",
            attn_q_a="attn.wq_a",
            attn_q_a_norm="attn.q_norm",
            attn_q_b="attn.wq_b",
            attn_kv="attn.wkv",
            attn_kv_a_norm=("attn.kv_norm", "attn.norm"),
            attn_sinks__weight="attn.attn_sink",
            attn_output_a=nn.Source(
                "attn.wo_a", lambda rows, c: rows.reshape(c.output_groups, -1, rows.shape[1])
            ),
            attn_output_b="attn.wo_b",
            indexer__attn_q_b="attn.indexer.wq_b",
            indexer__proj="attn.indexer.weights_proj",
            ffn_norm="ffn_norm",
            ffn_gate_inp__weight="ffn.gate.weight",
            exp_probs_b="ffn.gate",
            ffn_gate_tid2eid__weight="ffn.gate.tid2eid",
            **_compressor_names("attn", "attn"),
            **_compressor_names("indexer", "attn.indexer"),
            **{f"hc_{a}_{b}__weight": f"hc_{a}_{b}" for a in ("attn", "ffn") for b in _HYPER},
            **{f"ffn_{a}_exps": f"ffn.experts.{{expert}}.{b}" for a, b in _MATRICES.items()},
            **{f"ffn_{a}_shexp": f"ffn.shared_experts.{b}" for a, b in _MATRICES.items()},
        ),
        **{
            f"output_hc_{part}.weight": (f"hc_head_{part}", f"hc_head.hc_{part}") for part in _HYPER
        },
        "output_norm": "norm",
        "output": "head",
    }

    def __init__(self, c: Config) -> None:
        super().__init__(c)
        self.output_hc = nn.HyperConnection(c, "output_hc", last=True)
        self.spare += tuple(f"blk.{n}.exp_probs_b_vl." for n in range(c.layers))  # For images.

    def begin(self, c: Config) -> None:
        self.window_rope = nn.PlainRope(c, base=c.rope_base)
        self.window_rope.interleaved = True
        rope = nn.Rope(c.model_copy(update={"rope_base": c.compress_base}), interleaved=True)
        if rope.yarn_mix:  # The model was trained without YaRN's factor.
            rope.magnitude /= 1 + 0.1 * math.log(rope.stretch)
        self.rope_freqs = rope

    def block(self, c: Config) -> nn.HyperBlock:
        rope = self.rope_freqs if c.ratios[c.layer] else self.window_rope
        return nn.HyperBlock(c, Attention(c, rope), Mixture(c))

    def mtp(self, c: Config) -> MTP:
        return MTP(self, c)

    def __call__(self, batch: nn.Inputs) -> nn.Tensor:
        streams = self.embed(batch)[:, None].repeat_heads(self.config.streams)
        for block in self.blk:
            streams = block(streams, batch.positions, batch.tokens)
        return self.logits(self.output_hc.read(streams))

    def usual_hf_name(self, stored: str) -> str | None:
        name = stored.removeprefix("model.")
        biased = re.fullmatch(r"layers\.(\d+)\.ffn\.gate\.bias", name)
        idle = biased and int(biased[1]) < self.config.hash_layers
        return None if idle or re.match(r"mtp\.|vision\.|aligner\.|image_|.*_vl$", name) else name
