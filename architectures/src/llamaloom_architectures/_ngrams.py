"""Qwen4-Exp's per-layer embedding (PLE): hashed n-grams, which one layer adds to the streams."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from llamaloom import nn

_Row = Annotated[int, Field(ge=0, lt=1 << 31)]
_ROWS, _GOLDEN = "table_rows", 0x9E3779B97F4A7C15


class Config(nn.DecoderConfig):
    ngram_layers: list[int] = nn.key("ple.layers", default=[], max_length=1)
    ngram_size: int = nn.key("ple.ngram_size", hf="ngram_size", default=3, gt=1, le=16)
    ngram_heads: int = nn.key("ple.heads_per_ngram", hf="heads_per_ngram", default=8, gt=0, le=64)
    ngram_width: int = nn.key("embedding_length_per_layer_input", default=0, ge=0)
    ngram_taps: int = nn.key("ple.conv_kernel", hf="ple_conv_kernel_size", default=4, gt=0, le=64)
    end_token: int = nn.key("ple.eos_token_id", default=0, ge=0, lt=1 << 24)
    image_token: int = nn.key(
        "ple.image_token_id", hf="image_token_id", default=0, ge=0, lt=1 << 24
    )
    multipliers: list[Annotated[int, Field(ge=0, lt=1 << 64)]] = nn.key(
        "ple.layer_multipliers", default=[]
    )
    offsets: list[_Row] = nn.key("ple.head_offsets", default=[])
    primes: list[Annotated[_Row, Field(gt=0)]] = nn.key("ple.head_vocab_sizes", default=[])
    table_rows: int = nn.key(_ROWS, default=0, lt=1 << 31, exclude=True)

    @model_validator(mode="after")
    def _check_hashes(self) -> "Config":
        heads = (self.ngram_size - 1) * self.ngram_heads
        counts = len(self.multipliers), len(self.offsets), len(self.primes)
        if self.ngram_layers and counts != (self.ngram_size, heads, heads):
            raise ValueError(f"the n-grams' hashes are not for {heads} heads")
        if not all(0 <= layer < self.layers - self.draft_layers for layer in self.ngram_layers):
            raise ValueError(f"there is no layer {self.ngram_layers[0]} for the n-grams")
        return self

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        if not (layers := hf_config.get("ple_layer_ids")):
            return settings
        heads = (hf_config["ngram_size"] - 1) * hf_config["heads_per_ngram"]
        primes = list(itertools.islice(_primes(hf_config["ngram_vocab_size_base"]), heads))
        bound = max(1, ((1 << 63) - 1) // hf_config["vocab_size"] // 2)
        seeds = (hf_config["seed"] + _GOLDEN * (n + 1) for n in range(hf_config["ngram_size"]))
        end = (hf_config.get("text_config") or hf_config)["eos_token_id"]
        return settings | {
            "ngram_layers": [layer - 1 for layer in layers],
            "ngram_width": (hf_config.get("ple_embed_dim") or settings["width"]) // heads,
            "end_token": end[0] if isinstance(end, list) else end,
            "multipliers": [2 * (_split_mix(seed) % bound) + 1 for seed in seeds],
            "offsets": [0, *itertools.accumulate(primes[:-1])],
            "primes": primes,
            _ROWS: sum(primes) + -sum(primes) % hf_config["make_ngram_vocab_size_divisible_by"],
        }

    @classmethod
    def shape_settings(cls, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
        rows = shapes.get("per_layer_token_embd.weight", (0,))[0]
        return super().shape_settings(shapes) | {_ROWS: rows}

    def to_gguf(self) -> dict[str, Any]:
        keys = super().to_gguf()
        wide = keys.keys() & {"ple.layer_multipliers", "ple.head_offsets", "ple.head_vocab_sizes"}
        return keys | {key: list(map(np.uint64, keys[key])) for key in wide}

    def table(self) -> nn.NGramEmbedding:
        return nn.NGramEmbedding(
            max(self.table_rows, *map(sum, zip(self.offsets, self.primes, strict=True))),
            self.ngram_width,
            heads=len(self.primes),
            size=self.ngram_size,
            image_token=self.image_token or self.end_token,
            hashes=self._hashes,
        )

    def _hashes(self, ngrams: NDArray[np.int64]) -> NDArray[np.int64]:
        """Some heads for each length from 2 up. An n-gram does not reach past an end of text."""
        earlier = ngrams[:, 1:]
        earlier[np.cumsum((earlier < 0) | (earlier == self.end_token), 1) > 0] = self.end_token
        products = ngrams.astype(np.uint64) * np.array(self.multipliers, np.uint64)
        mixed = np.bitwise_xor.accumulate(products, 1)[:, 1:].repeat(self.ngram_heads, 1)
        rows = (mixed % np.array(self.primes, np.uint64)).astype(np.int64)
        return rows + np.array(self.offsets, np.int64)


def _primes(start: int) -> Iterator[int]:
    numbers = range(max(start, 2), 1 << 31)
    return (n for n in numbers if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _split_mix(seed: int) -> int:
    """The SplitMix64 generator's next number."""
    value = (seed + _GOLDEN) % (1 << 64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        value = (value ^ value >> shift) * factor % (1 << 64)
    return value ^ value >> 31


class StreamNorm(nn.Scale):
    """RMSNorm of each stream, with weights of its own."""

    def __init__(self, c: Any) -> None:
        super().__init__(c.streams * c.width)
        self._epsilon = c.epsilon

    def __call__(self, x: nn.Tensor) -> nn.Tensor:
        return nn.rms_norm(x, self._epsilon) * self.weight.reshape(*x.shape[1:])


class Injection(nn.Module):
    """Each stream takes the n-grams' value as it matches their key, and that is convolved too."""

    flat = True

    def __init__(self, c: Any) -> None:
        wide, inputs = c.streams * c.width, len(c.primes) * c.ngram_width
        self.ple_key, self.ple_value = nn.Linear(inputs, wide), nn.Linear(inputs, c.width)
        self.ple_norm_key, self.ple_norm_query = StreamNorm(c), StreamNorm(c)
        self.ple_norm_conv, self.ple_conv1d = StreamNorm(c), nn.Scale(wide, c.ngram_taps)
        self.delays = [nn.Delay(wide, c.ngram_size) for _ in range(c.ngram_taps - 1)]

    def __call__(self, streams: nn.Tensor, ngrams: nn.Tensor) -> nn.Tensor:
        width, taps = streams.shape[2], self.ple_conv1d.weight.mT
        keys, value = nn.project(ngrams, self.ple_key, self.ple_value)
        products = self.ple_norm_key(keys.split_heads(width)) * self.ple_norm_query(streams)
        scores = nn.sum(products, keepdims=True) * width**-0.5
        roots = scores / nn.sqrt(nn.sqrt(scores * scores + 1e-24))  # They keep their signs.
        taken = value[:, None] * nn.sigmoid(roots)
        x = self.ple_norm_conv(taken).join_heads()
        mixed = x * taps[-1]
        for back, delay in enumerate(self.delays, 2):
            mixed = mixed + (x := delay(x)) * taps[-back]
        return taken + nn.silu(mixed).split_heads(width)
