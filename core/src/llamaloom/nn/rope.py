"""Rotary position embedding, with linear, YaRN, Llama 3 and LongRoPE scaling."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UnsupportedError
from .config import DecoderConfig, hf_rope, key
from .functions import by_position, position_ids
from .module import Module
from .tensor import Operation, Tensor, Weight, require

rotation = Operation("rope")


class Rope(Module):
    """Rotary position embedding. Pairs are neighbours if `interleaved`, else i and i + size / 2.

    Keep it in the model's attribute `rope_freqs`: that is where GGUF has the factors that divide
    each pair's frequency.
    """

    def __init__(self, config: DecoderConfig, *, interleaved: bool = False) -> None:
        self.interleaved = interleaved
        self.size = config.rope_size
        self.base = config.rope_base
        self.stretch = 1.0 if config.rope_scaling == "none" else config.rope_factor or 1.0
        self.trained_context = config.rope_trained_context or config.context_length
        self.yarn_mix = config.yarn_mix if config.rope_scaling == "yarn" else 0.0
        self.yarn_betas = (config.yarn_beta_fast, config.yarn_beta_slow)
        self.magnitude = config.rope_magnitude
        """On top of the 1 + 0.1 ln(stretch) that YaRN applies."""
        self.weight: Weight | None = Weight(self.size // 2, optional=True)
        self.axes: NDArray[np.intp] | None = None
        """For each pair, the axis of `Tile.positions` that it turns with."""
        self._divisors: NDArray[np.float32] | None = None

    def divisors(self, context: int) -> Weight | NDArray[np.float32] | None:
        """The divisor of each pair's frequency, for a text of at most this many tokens."""
        return self.weight or self._divisors

    def smooth_yarn(self) -> "Rope":
        """Let YaRN's ramp start and end between two pairs, which ggml's own cannot."""
        if self.yarn_mix:
            turns = self.trained_context / (2 * np.pi * np.array(self.yarn_betas))
            ends = (self.size * np.log(turns) / (2 * math.log(self.base))).clip(0, self.size - 1)
            kept = np.interp(np.arange(self.size // 2), ends, [self.yarn_mix, 0])
            self._divisors = (1 / (kept + (1 - kept) / self.stretch)).astype(np.float32)
            self.magnitude *= 1 + 0.1 * math.log(self.stretch)
            self.stretch, self.yarn_mix = 1.0, 0.0
        return self

    def take_turns(self, sections: Sequence[int]) -> "Rope":
        """Interleaved M-RoPE: the three axes take turns, each until it has its section's pairs."""
        if len(sections) >= 3:
            turn, axis = np.divmod(np.arange(self.size // 2), 3)
            self.axes = np.where(turn < np.array(sections)[axis], axis, 0)
        return self

    def in_sections(self, sections: Sequence[int]) -> "Rope":
        """Qwen2-VL's M-RoPE: each of up to four axes has a run of its section's pairs."""
        if any(sections):
            ends = np.cumsum(sections)
            self.axes = np.searchsorted(ends, np.arange(self.size // 2) % ends[-1], side="right")
        return self

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        fits = (
            positions.op is position_ids
            and len(x.shape) == 3
            and x.shape[0] == positions.shape[0]
            and x.shape[2] >= self.size > 0
            and x.shape[2] % 2 == self.size % 2 == 0
        )
        require(fits, f"a rotation of {self.size} values of each head", x, positions)
        return rotation(x, positions, self)

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        rope = hf_rope(hf_config)
        if rope["rope_type"] == "proportional":  # The pairs after this share do not turn.
            still = np.arange(self.size // 2) >= int(rope["partial_rotary_factor"] * self.size / 2)
            return {"weight": np.where(still, 1e30, 1).astype(np.float32)}
        if rope["rope_type"] != "llama3":
            return {}
        # Pairs that turn often within the trained context keep their frequency, those that turn
        # rarely are slowed by the whole factor, and those between are blended.
        frequencies = self.base ** -(np.arange(0, self.size, 2) / self.size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return {"weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


class PlainRope(Rope):
    """RoPE with no scaling and a base of its own, for sliding window layers."""

    def __init__(self, config: DecoderConfig, *, base: float, size: int = 0) -> None:
        plain = {"rope_base": base, "rope_scaling": "none", "rope_magnitude": 1.0}
        super().__init__(config.model_copy(update=plain | {"rope_size": size or config.rope_size}))
        self.weight = None

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        return {}


class WindowRopeConfig(DecoderConfig):
    """The config of a decoder whose sliding window layers have an unscaled RoPE of their own."""

    hf_windows = True

    # For these two, 0 means that of the other layers.
    window_base: float = key("rope.freq_base_swa", default=0.0, ge=0, le=1e30)
    window_rope_size: int = key("rope.dimension_count_swa", default=0, ge=0, le=4096)

    @classmethod
    def hf_settings(cls, hf_config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().hf_settings(hf_config)
        if not settings.get("window"):
            return settings
        rope = hf_rope(hf_config, "sliding_attention")
        if rope["rope_type"] != "default":
            raise UnsupportedError("RoPE scaling in sliding window layers is not supported.")
        size = settings.get("head_size") or settings["width"] // settings["heads"]
        share = rope.get("partial_rotary_factor", hf_config.get("partial_rotary_factor")) or 1
        return settings | {"window_base": rope["rope_theta"], "window_rope_size": int(size * share)}

    def window_rope(self) -> PlainRope:
        return PlainRope(self, base=self.window_base or self.rope_base, size=self.window_rope_size)


class LongRope(Rope):
    """RoPE with one set of factors for texts within the trained context, and one for longer."""

    flat = True

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.weight = None
        self.rope_factors_short = _Factors(self.size, "short_factor")
        self.rope_factors_long = _Factors(self.size, "long_factor")

    def divisors(self, context: int) -> Weight | None:
        long = context > self.trained_context
        return (self.rope_factors_long if long else self.rope_factors_short).weight


class _Factors(Module):
    def __init__(self, size: int, hf_name: str) -> None:
        self.weight: Weight | None = Weight(size // 2, optional=True)
        self._size, self._hf_name = size, hf_name

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        factors = hf_rope(hf_config).get(self._hf_name)
        return {"weight": np.array(factors, np.float32).reshape(self._size // 2)} if factors else {}


@dataclass(frozen=True)
class AttentionTemperature:
    """Llama 4's factor on queries: 1 + scale * ln(1 + (position + offset) // length)."""

    scale: float
    length: int
    offset: int = 0

    def __call__(self, q: Tensor, positions: Tensor) -> Tensor:
        return q * by_position(positions, _growth(self)) if self.scale else q


@functools.cache
def _growth(t: AttentionTemperature) -> Callable[[NDArray[np.int32]], NDArray[np.floating]]:
    """One function for all layers with these settings, so that they share its input."""
    return lambda at: 1 + t.scale * np.log1p((at + t.offset) // t.length)


def interleave_halves(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorder a projection's rows so that values i and i + head_size / 2 become neighbours."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
