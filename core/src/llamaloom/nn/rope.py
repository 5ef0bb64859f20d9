"""Rotary position embedding, with linear, YaRN and Llama 3 scaling."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .config import DecoderConfig, hf_rope
from .module import Module, Weight
from .tensor import Tensor, require


class Rope(Module):
    """Rotates pairs of a head's values: neighbours if `interleaved`, else i and i + size / 2.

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

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        fits = (
            positions.op == "positions"
            and len(x.shape) == 3
            and x.shape[0] == positions.shape[0]
            and x.shape[2] >= self.size
            and x.shape[2] % 2 == 0
        )
        require(fits, f"a rotation of {self.size} values of each head", x, positions)
        return Tensor("rope", (x, positions), x.shape, self)

    def derive_weights(self, hf_config: Mapping[str, Any]) -> dict[str, NDArray[np.float32]]:
        rope = hf_rope(hf_config)
        if rope["rope_type"] != "llama3":
            return {}
        # Pairs that turn often within the trained context keep their frequency, those that turn
        # rarely are slowed by the whole factor, and those between are blended.
        frequencies = self.base ** -(np.arange(0, self.size, 2) / self.size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return {"weight": (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32)}


def interleave_halves(rows: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorder a projection's rows so that values i and i + head_size / 2 become neighbours."""
    return rows.reshape(-1, 2, head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
