"""Samples all rows of a step at once, for the requests whose sampler chains are standard."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...hookspecs import StandardStage

_ORDER = "ban", "top_k", "top_p", "min_p", "temperature", "draw"
_BANNED = 1e30  # What a banned token's logit loses. It is finite, so that no NaN can follow.
_MIN_TEMPERATURE = 1e-6
# Bounds on what F32 can be off by, twice over: a logit, relative to the largest magnitude in its
# row, and a running total of up to 128 exponentials, relative to the whole.
_ROUNDING, _SUMMING = 1e-6, 2e-5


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
        self._chains, self._rows, self._most = chains, np.arange(count), most
        self._ranked = np.empty((count, width), np.float32)
        self._matches = np.empty((count, width), np.bool_)
        self._below = np.empty((count, most + 1), np.float32)  # Each logit less the largest.
        # The running totals of the probabilities for top-p, and of those for the draw.
        self._totals = np.empty((2, count, most), np.float32)
        self._factors = np.ones((2, count, most), np.float32)
        self._factors[1] /= np.maximum(temperatures, _MIN_TEMPERATURE)[:, None]
        self._last = np.minimum(top_k, most) - 1
        self._top_p = np.array([p if p < 1 else 2 for p in top_p], np.float32)
        self._uniforms = np.array(uniforms, np.float32)
        # Column c is the least that place c + 1 must have: by min-p, or beyond reach past top-k.
        floors = np.array([math.log(p) if p > 0 else -math.inf for p in min_p], np.float32)
        within = np.arange(most) < self._last[:, None]
        self._floors = np.where(within, floors[:, None], np.float32(math.inf))
        self._greedy, self._tokens = most == 1, list[int]()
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
        rows, matches = self._rows, self._matches
        if self._greedy:
            places, values = np.zeros_like(rows), np.maximum.reduce(logits, 1)
        else:
            # Sorting values alone is three times as quick as sorting them with their tokens.
            self._ranked[:] = logits
            self._ranked.sort()
            places = self._draw(ranked := self._ranked[:, ::-1])
            values = ranked[rows, places]
        np.equal(logits, values[:, None], out=matches)
        tokens: list[int] = ids[rows, matches.argmax(1)].tolist()
        if np.count_nonzero(matches) > len(rows):  # Of equal logits, the lower id ranks first.
            for row in (matches.sum(1) > 1).nonzero()[0]:
                among = places[row] - np.count_nonzero(logits[row] > values[row])
                tokens[row] = sorted(ids[row][matches[row]].tolist())[among]
        self._tokens = tokens
        return tokens

    def renew(self, forecasts: Sequence[Forecast]) -> bool:
        """Take the next step's forecasts, if only their random numbers are new."""
        chains, uniforms = zip(*forecasts, strict=True)
        if same := chains == self._chains:
            self._uniforms[:] = uniforms
        return same

    def warm_up(self) -> None:
        """Sample made-up rows, which brings numpy's routines back into the processor's caches."""
        self(*_made_up(*self._ranked.shape))

    def choices(self) -> list[Choice | None]:
        """The latest call's tokens, with None for one so near a border that it may differ."""
        if self._greedy:
            return [Choice(token, draws=False) for token in self._tokens]
        plain, tempered = self._totals
        # How far a logit may be off, and so by what share a probability may be.
        size = np.abs(self._logits).max(1, keepdims=True).astype(np.float64)
        error = _SUMMING + _ROUNDING * size * np.maximum(1, self._factors[1, :, :1])
        near = np.abs(self._below[:, 1:] - self._floors) <= error
        near |= np.abs(plain - self._enough) <= error * plain[:, -1:]
        near |= np.abs(tempered - self._target) <= error * tempered[:, -1:]
        each = zip(self._tokens, self._kept.tolist(), near.any(1).tolist(), strict=True)
        return [None if doubt else Choice(token, last > 0) for token, last, doubt in each]

    def _draw(self, ranked: NDArray[np.float32]) -> NDArray[np.intp]:
        """The place of each row's token among its logits, which descend."""
        rows, below, totals = self._rows, self._below, self._totals
        np.subtract(ranked[:, : self._most + 1], ranked[:, :1], out=below)
        np.exp(np.multiply(below[:, :-1], self._factors, out=totals), out=totals)
        plain, tempered = np.add.accumulate(totals, 2, out=totals)
        self._enough = (plain[rows, self._last] * self._top_p)[:, None]
        ends = plain >= self._enough
        ends |= below[:, 1:] < self._floors
        self._kept = ends.argmax(1)  # The last place that is kept.
        self._target = (tempered[rows, self._kept] * self._uniforms)[:, None]
        places: NDArray[np.intp] = (tempered > self._target).argmax(1)
        return places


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


@functools.lru_cache(maxsize=4)
def _made_up(count: int, width: int) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    ids = np.tile(np.arange(width, dtype=np.int32), (count, 1))
    return (ids / -8).astype(np.float32), ids
