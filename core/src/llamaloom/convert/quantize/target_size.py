"""Chooses each tensor's type so that a file of a given size loses least.

A type's cost is the error that it makes in a tensor's output, weighted by the importance matrix
and relative to that output, times how much the model's predictions suffer from such an error.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...ggml.types import TYPES_BY_NAME, TensorType, dequantize
from ...system.progress import progress_bar
from ..gguf.header import alignment_of, padded
from ..gguf.tensors import OutputTensor, TensorSource, Values
from ..gguf.writer import Destination, Shard, start_pool
from .quant_rules import layer_of, roles_of
from .quant_types import TOO_COARSE

_NAMES = "IQ1_M IQ2_XXS IQ2_XS IQ2_S Q2_K IQ3_XXS IQ3_S Q3_K IQ4_XS IQ4_NL Q4_K Q5_0 Q5_K Q5_1 Q6_K"
_TYPES = [TYPES_BY_NAME[name] for name in (*_NAMES.split(), "Q8_0", "F16")]
_SAMPLED_VALUES, _MIN_ROWS = 1 << 14, 4
_MAX_BITS_BELOW_MEAN = 1.75
# The KL divergence that a relative error causes, as SmolLM2's Fisher information has it, against
# that of a feed-forward matrix in the middle. The two tables' figures are for each layer.
_SENSITIVITY = {"query": 0.5, "key": 0.8, "value": 0.8, "merge": 0.6, "down": 1.3}
_TABLES = {"output": 5, "embedding": 0.2}
# The matrix weighs columns by one text. This share of the cost guards the others.
_UNWEIGHTED_SHARE = 0.2


class _Trial(NamedTuple):
    energy: float
    """The mean square of the tensor's output."""
    weighted: NDArray[np.float64]
    """Each type's squared error, relative to the energy. It is infinite if that is no option."""
    unweighted: NDArray[np.float64]


def types_for_size(
    budget: int,
    draft: Sequence[Shard],
    free: Sequence[TensorSource],
    importance: Mapping[str, Values],
    to: Destination,
) -> dict[str, TensorType]:
    """Types for the `free` tensors of the draft, with which all its files are within the budget."""
    alignments = {t.source.name: alignment_of(s.metadata) for s in draft for t in s.tensors}
    sizes = np.array(
        [[padded(kind.nbytes(s.shape), alignments[s.name]) for kind in _TYPES] for s in free]
    ).reshape(len(free), len(_TYPES))
    rest = sum(shard.size() for shard in draft)
    rest -= sum(padded(s.type.nbytes(s.shape), alignments[s.name]) for s in free)
    mean_bits = 16 * (budget - rest) / max(int(sizes[:, -1].sum()), 1)
    usable = np.array([_usable(s, s.name in importance, mean_bits) for s in free], bool)
    least = rest + np.where(usable.reshape(sizes.shape), sizes, sizes[:, -1:]).min(1).sum()
    if least > budget:
        raise InputError(
            f"The model does not fit in {budget / 1e6:,.1f} MB: its smallest mix takes "
            f"{least / 1e6:,.1f} MB. Raise the target size."
        )
    if not free:
        return {}

    pool, trials = start_pool(to), {}
    try:
        with progress_bar("Weighing", len(free), "tensor", shown=to.progress) as advance:
            results = pool.map(functools.partial(_try, importance), free, usable)
            for source, trial in zip(free, results, strict=True):
                trials[source.name] = trial
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    roles = roles_of({t.source.name: t.source.shape for shard in draft for t in shard.tensors})
    chosen = allocate(sizes, _costs(trials, roles), min(budget - rest, int(sizes.sum())))
    return {source.name: _TYPES[index] for source, index in zip(free, chosen, strict=True)}


def allocate(sizes: NDArray[np.int64], costs: NDArray[np.float64], budget: int) -> list[int]:
    """A column for each row. From the smallest, it takes whatever step gains most for its bytes."""
    rows = np.arange(len(sizes))
    chosen = np.lexsort((costs, sizes, np.isinf(costs)))[:, 0]
    while True:
        more = sizes - sizes[rows, chosen, None]
        gain = costs[rows, chosen, None] - costs
        fits = (more <= budget - sizes[rows, chosen].sum()) & (gain > 0)
        if not fits.any():
            return list(map(int, chosen))
        row, column = divmod(np.where(fits, gain / np.maximum(more, 1), 0).argmax(), sizes.shape[1])
        chosen[row] = column


def _usable(source: TensorSource, guided: bool, mean_bits: float) -> list[bool]:
    """Types far below the mean never win, and they are the slowest to try."""
    least = min(mean_bits - _MAX_BITS_BELOW_MEAN, 4.25)
    return [
        source.shape[-1] % kind.block == 0
        and kind.bits >= least
        and (guided or not (kind.needs_importance or kind.name in TOO_COARSE))
        for kind in _TYPES
    ]


def _try(
    importance: Mapping[str, Values], source: TensorSource, usable: NDArray[np.bool_]
) -> _Trial:
    """On some rows from all over the tensor."""
    (count, height), width = source.matrices, source.shape[-1]
    picks = np.linspace(0, count * height - 1, max(_MIN_ROWS, _SAMPLED_VALUES // width))
    numbers = np.unique(picks.astype(int)).tolist()
    read, guide = source.open(), importance.get(source.name)
    rows = {number: read(number, number + 1) for number in numbers}
    values = np.concatenate(list(rows.values())).astype(np.float64)
    weights = 1.0 if guide is None else guide[np.array(numbers) // height]
    errors = np.full((2, len(_TYPES)), np.inf)
    for index in np.flatnonzero(usable):
        tensor = OutputTensor(source, _TYPES[index], guide)
        data = np.concatenate([tensor.encode(lambda n, _: rows[n], n, n + 1) for n in rows])
        squares = (dequantize(data, tensor.type).reshape(values.shape) - values) ** 2
        errors[:, index] = (weights * squares).mean(), squares.mean()
    energy, plain = (max(float((w * values**2).mean()), 1e-100) for w in (weights, 1))
    return _Trial(energy, errors[0] / energy, errors[1] / plain)


def _costs(trials: Mapping[str, _Trial], roles: Mapping[str, str]) -> NDArray[np.float64]:
    layers = max(1, *(layer_of(name) + 1 for name in roles))
    costs = []
    for name, trial in trials.items():
        role, layer = roles[name], layer_of(name)
        factor = _TABLES[role] * layers if role in _TABLES else _SENSITIVITY.get(role, 1)
        if layer >= 0:  # Later layers matter more, and so do both ends.
            factor *= 2 ** (1.5 * (layer / layers - 0.5)) * (2 if layer in (0, layers - 1) else 1)
        weighted = trial.weighted * (_prominence(name, trials) if role in ("down", "merge") else 1)
        costs.append(factor * (weighted + _UNWEIGHTED_SHARE * trial.unweighted))
    return np.array(costs)


def _prominence(name: str, trials: Mapping[str, _Trial]) -> float:
    """A few layers write far more to the residual stream than those nearby, and matter more."""
    near = (re.sub(r"\d+", str(layer_of(name) + step), name, count=1) for step in range(-2, 3))
    usual = np.median([trials[other].energy for other in (name, *near) if other in trials])
    return float(max(1, trials[name].energy / usual) ** 0.6)
