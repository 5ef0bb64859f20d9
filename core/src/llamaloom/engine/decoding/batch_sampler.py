"""Samples all rows of a step at once, for the requests whose sampler chains are standard."""

import bisect
import functools
import itertools
import math
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...hookspecs import StandardStage

_ORDER = "ban", "top_k", "top_p", "min_p", "temperature", "draw"
_LOW, _HIGH = (0, 1) if sys.byteorder == "little" else (1, 0)
_BANNED = 1e30  # What a banned token's logit loses. It is finite, so that no NaN can follow.
_MIN_TEMPERATURE = 1e-6
_ROUNDING = 1e-6  # Of a logit, relative to the row's largest magnitude: 16 times that of an F32.


class StandardChain(NamedTuple):
    """A sampler chain that has only the standard stages, in this order. The default is greedy."""

    banned: frozenset[int] = frozenset()
    top_k: int = 1
    top_p: float = 1.0
    min_p: float = 0.0
    temperature: float = 1.0

    @classmethod
    def of(cls, stages: Iterable[StandardStage | None]) -> "StandardChain | None":
        """The chain of these stages, or None if one is not standard, or is out of order."""
        banned, values, latest = frozenset[int](), dict[str, float](), 0
        for stage in stages:
            if stage is None:
                return None
            if stage.kind == "greedy":
                return cls(banned)
            if (place := _ORDER.index(stage.kind)) < latest or stage.kind in values:
                return None
            latest = place
            if stage.kind == "ban":
                banned |= stage.tokens
            else:
                values[stage.kind] = stage.value
        if "draw" not in values:
            return cls(banned)
        if "top_k" not in values:
            return None
        rest = values.get("top_p", 1), values.get("min_p", 0), values.get("temperature", 1)
        return cls(banned, int(values["top_k"]), *rest)


class Forecast(NamedTuple):
    """What a request's next token depends on, apart from its logits."""

    chain: StandardChain = StandardChain()
    uniform: float = 0.0
    """The next number of its random generator."""


class Choice(NamedTuple):
    """The token that a sampler chain is certain to choose."""

    token: int
    draws: bool
    """Whether the chain would use up a random number on it."""


class BatchSampler:
    """Samples each row of a device's top-k shortlist by its `Forecast`.

    Its arithmetic rounds differently from the chains', so a token is at first a prediction, which
    lets the next step start. `choices` then says which predictions no rounding could change.

    The device is idle during the call, so all that needs no logits is done on construction.
    """

    def __init__(self, forecasts: Sequence[Forecast], width: int, vocab_size: int) -> None:
        chains, uniforms = zip(*forecasts, strict=True)
        banned, top_k, top_p, min_p, temperatures = zip(*chains, strict=True)
        count, most = len(chains), min(max(top_k), width - 1)
        self._rows = np.arange(count)
        # A key has a token's distance from the largest logit above its id. Distances are not
        # negative, so their bits sort as integers: by logit, and of equals the lower id first.
        self._keys = np.empty((count, width), np.int64)
        self._ids = self._keys.view(np.int32)[:, _LOW::2]
        self._distances = self._keys.view(np.float32)[:, _HIGH::2]
        self._nearest = np.empty((count, most))
        self._totals = np.empty((2, count, most))  # The running totals for top-p, and for the draw.
        self._factors = np.full((2, count, most), -1.0)
        self._factors[1] /= np.maximum(temperatures, _MIN_TEMPERATURE)[:, None]
        self._last = np.minimum(top_k, most) - 1
        self._top_p = np.array([p if p < 1 else 2 for p in top_p])
        self._uniforms = np.array(uniforms)
        # Min-p limits the distance. Past a row's top-k, every distance exceeds the limit.
        reach = np.array([-math.log(p) if p > 0 else math.inf for p in min_p])
        self._limits = np.where(np.arange(1, most) <= self._last[:, None], reach[:, None], -1)
        self._cut = np.ones((count, most), np.bool_)  # Column c: whether place c + 1 is dropped.
        self._greedy = most == 1
        self._penalties: NDArray[np.float32] | None = None
        if any(banned):
            kinds = tuple(dict.fromkeys(banned))
            self._penalties = _penalties(kinds, vocab_size)
            self._offsets = np.array([[kinds.index(own) * vocab_size] for own in banned])

    def __call__(self, logits: NDArray[np.float32], ids: NDArray[np.int32]) -> list[int]:
        """A token for each row. The logits must be finite, and may be in any order."""
        self._logits = logits
        if self._penalties is not None:
            logits = logits - self._penalties.take(ids + self._offsets, mode="clip")
        np.subtract(np.maximum.reduce(logits, 1, keepdims=True), logits, out=self._distances)
        self._ids[:] = ids
        self._chosen = self._keys.argmin(1) if self._greedy else self._draw()
        self._tokens: list[int] = self._ids[self._rows, self._chosen].tolist()
        return self._tokens

    def choices(self) -> list[Choice | None]:
        """The latest call's tokens, with None for one so near a border that it may differ."""
        if self._greedy:
            return [Choice(token, draws=False) for token in self._tokens]
        rows, chosen, (plain, tempered) = self._rows, self._chosen, self._totals
        # How far a logit may be off, and so by what share a probability may be.
        size = np.abs(self._logits).max(1, keepdims=True).astype(np.float64)
        error = _ROUNDING * (1 + size) * np.maximum(1, -self._factors[1, :, :1])
        near = np.abs(self._nearest[:, 1:] - self._limits) <= error
        near |= np.abs(plain[:, :-1] - self._enough) <= error * plain[:, -1:]
        unsure = near.any(1) | (np.abs(tempered - self._target) <= error * tempered[:, -1:]).any(1)
        # Rounding may have made two distances equal, and so put their tokens in the wrong order.
        own = self._distances[rows, chosen]
        unsure |= own == self._distances[rows, chosen + 1]
        unsure |= own == self._distances[rows, chosen - 1]
        each = zip(self._tokens, self._kept.tolist(), unsure.tolist(), strict=True)
        return [None if doubt else Choice(token, last > 0) for token, last, doubt in each]

    def _draw(self) -> NDArray[np.intp]:
        rows, nearest, totals, cut = self._rows, self._nearest, self._totals, self._cut[:, :-1]
        self._keys.sort()
        nearest[:] = self._distances[:, : nearest.shape[1]]
        np.exp(np.multiply(nearest, self._factors, out=totals), out=totals)
        plain, tempered = np.add.accumulate(totals, 2, out=totals)
        self._enough = (plain[rows, self._last] * self._top_p)[:, None]
        np.greater_equal(plain[:, :-1], self._enough, out=cut)
        cut |= nearest[:, 1:] > self._limits
        self._kept = self._cut.argmax(1)  # The last place that is kept.
        self._target = (tempered[rows, self._kept] * self._uniforms)[:, None]
        chosen: NDArray[np.intp] = (tempered > self._target).argmax(1)
        return chosen


class RowSampler:
    """A `BatchSampler` for one row, on which Python's loops are quicker than starting numpy's."""

    def __init__(self, forecast: Forecast) -> None:
        self._chain, self._uniform = forecast

    def __call__(self, logits: NDArray[np.float32], ids: NDArray[np.int32]) -> list[int]:
        banned, top_k, top_p, min_p, temperature = self._chain
        [values], [tokens] = logits.tolist(), ids.tolist()
        for token in banned.intersection(tokens) if banned else ():
            values[tokens.index(token)] = -_BANNED
        ranked = sorted(values, reverse=True)[:top_k]
        weights = [math.exp(value - ranked[0]) for value in ranked]
        totals = list(itertools.accumulate(weights))
        kept = weights[: bisect.bisect_left(totals, top_p * totals[-1]) + 1]
        power = 1 / max(temperature, _MIN_TEMPERATURE)
        totals = list(itertools.accumulate([weight**power for weight in kept if weight >= min_p]))
        place = bisect.bisect_right(totals, self._uniform * totals[-1], hi=len(totals) - 1)
        if values.count(value := ranked[place]) == 1:
            return [tokens[values.index(value)]]
        equals = sorted(token for token, own in zip(tokens, values, strict=True) if own == value)
        return [equals[place - ranked.index(value)]]

    def choices(self) -> list[Choice | None]:
        """There is time for one request to run its own chain."""
        return [None]


@functools.lru_cache(maxsize=4)
def _penalties(kinds: tuple[frozenset[int], ...], vocab_size: int) -> NDArray[np.float32]:
    """For each set of banned tokens in turn, what every token's logit loses."""
    table = np.zeros((len(kinds), vocab_size), np.float32)
    for row, banned in zip(table, kinds, strict=True):
        row[[token for token in banned if 0 <= token < vocab_size]] = _BANNED
    return table.reshape(-1)
