"""Fits a model into GPU memory (`-ngl auto`): chooses each layer's GPU and the context size.

This is arithmetic on sizes, and knows nothing of models or of ggml.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...config.options import DeviceOptions
from ...ggml.devices import Device, DeviceMemory
from ..attention.base import BLOCK

_MAX_HEADROOM = 1 << 30


class LayerSize(NamedTuple):
    """The bytes that a layer takes on its device: dense weights, experts, and KV cache."""

    fixed: int
    experts: int
    per_token: int


@dataclass(frozen=True)
class OffloadChoice:
    """One candidate for GPU offload: the layers' devices, and the KV cache's size."""

    layer_devices: tuple[Device | None, ...]
    """Each layer's GPU, or None for the CPU."""
    cpu_experts: int
    """The experts of this many first layers stay on the CPU."""
    cells: int
    op_offload: bool = True
    """Whether a GPU may take large batches for weights that are on the CPU."""


Needs = Callable[[OffloadChoice], Mapping[Device, int]]


def headroom(room: DeviceMemory, options: DeviceOptions) -> int:
    """The bytes left free for the driver, and for a backend's own scratch memory."""
    if options.fit_target is not None:
        return options.fit_target << 20
    return min(_MAX_HEADROOM, room.total // 10)


class Fitter:
    """Searches for the largest offload that fits the GPUs' free memory.

    `stored` gives each GPU's bytes of weights and KV cache, and `buffers`, which is slow, those of
    compute buffers. `shares` has the GPUs that take layers, each with any --tensor-split share.
    """

    def __init__(
        self,
        sizes: Sequence[LayerSize],
        rooms: Mapping[Device, DeviceMemory],
        shares: Mapping[Device, float | None],
        options: DeviceOptions,
        *,
        stored: Needs,
        buffers: Needs,
    ) -> None:
        self._sizes, self._shares, self._options = sizes, shares, options
        self._budgets = {gpu: room.free - headroom(room, options) for gpu, room in rooms.items()}
        self._stored, self._buffers = stored, buffers
        self._arrange = functools.cache(self._arrangement)

    def choose(
        self, *, wanted: int, least: int, layers: int | None
    ) -> tuple[OffloadChoice, list[str]]:
        """The choice and its reasons. The context shrinks first, then experts and layers leave.

        If `layers` is given, only the context may shrink, and the choice may not fit.
        """
        total = len(self._sizes)
        count = total if layers is None else min(layers, total)
        moved = total if self._options.cpu_moe else min(self._options.n_cpu_moe, total)
        if self._fits(count, moved, wanted):
            return self._arrange(count, moved, wanted), []

        reasons = []
        if least < wanted:
            steps = [*range(least, wanted, BLOCK)]
            cells = _last(steps, lambda cells: self._fits(count, moved, cells))
            reasons.append(
                f"The context was cut from {wanted:,} to {cells or least:,} tokens, to leave room "
                "for layers. Set it with -c."
            )
            if cells:
                return self._arrange(count, moved, cells), reasons
        if layers is not None:
            return self._arrange(count, moved, least), reasons

        if any(size.experts for size in self._sizes[moved:]):
            # A token uses few of the experts, so they lose least by leaving.
            moved = _last(range(total, moved, -1), lambda n: self._fits(count, n, least)) or total
            left = sum(bool(size.experts) for size in self._sizes[:moved])
            reasons.append(f"The experts of {left} layers stay on the CPU, for want of room.")
            if self._fits(count, moved, least):
                return self._arrange(count, moved, least), reasons
        most = _last(range(count), lambda n: self._fits(n, moved, least))
        fit = f"Only {most} of {total} layers fit" if most else "No layer fits"
        if len(self._shares) > 1 and None not in self._shares.values():
            reasons.append(f"{fit} in the free memory, in the shares of --tensor-split.")
        else:
            reasons.append(f"{fit} in the free memory.")
        if most is None:  # The CPU has its own limit for the context.
            return OffloadChoice((None,) * total, moved, least, op_offload=False), reasons[-1:]
        return self._arrange(most, moved, least), reasons

    def _fits(self, count: int, moved: int, cells: int) -> bool:
        choice = self._arrange(count, moved, cells)
        return self._within(self._stored(choice)) and self._within(
            self._stored(choice), self._buffers(choice)
        )

    def _within(self, *needs: Mapping[Device, int]) -> bool:
        totals = {gpu: sum(need.get(gpu, 0) for need in needs) for gpu in self._budgets}
        return all(total <= max(self._budgets[gpu], 0) for gpu, total in totals.items())

    def _arrangement(self, count: int, moved: int, cells: int) -> OffloadChoice:
        first = len(self._sizes) - count

        def choice(layer_devices: Sequence[Device]) -> OffloadChoice:
            return OffloadChoice((*[None] * first, *layer_devices), moved, cells)

        if len(self._shares) == 1 or None not in self._shares.values():
            return choice(_by_share(count, {gpu: n or 0 for gpu, n in self._shares.items()}))
        costs = [
            size.fixed + (size.experts if number >= moved else 0) + size.per_token * cells
            for number, size in enumerate(self._sizes)
        ][first:]
        budgets = {gpu: self._budgets[gpu] for gpu in self._shares}
        draft = choice(_by_room(costs, budgets))
        if not self._within(self._stored(draft)):
            return draft
        # Compute buffers are about the same for few layers as for many, so they come off first.
        buffers = self._buffers(draft)
        return choice(_by_room(costs, {g: n - buffers.get(g, 0) for g, n in budgets.items()}))


def _last(values: Sequence[int], fits: Callable[[int], bool]) -> int | None:
    """Of values that fit up to some point, the last that does."""
    found = bisect.bisect_left(values, True, key=lambda value: not fits(value))
    return values[found - 1] if found else None


def _by_share(count: int, shares: Mapping[Device, float]) -> list[Device]:
    """Divide layers by their number, as llama.cpp's --tensor-split does."""
    gpus, ends = list(shares), list(itertools.accumulate(shares.values()))
    places = (bisect.bisect_right(ends, number / count * ends[-1]) for number in range(count))
    return [gpus[min(place, len(gpus) - 1)] for place in places]


def _by_room(costs: Sequence[int], budgets: Mapping[Device, int]) -> list[Device]:
    """Divide layers into runs, such that the fullest GPU is as empty as it can be."""
    budgets = {gpu: budget for gpu, budget in budgets.items() if budget > 0} or dict.fromkeys(
        budgets, 1
    )

    def fill(level: float) -> list[Device]:
        gpus: list[Device] = []
        for gpu, budget in budgets.items():
            left = level * budget
            while len(gpus) < len(costs) and (left := left - costs[len(gpus)]) >= 0:
                gpus.append(gpu)
        return gpus

    low, high = 0.0, 2 * sum(costs) / max(budgets.values())
    for _ in range(40):
        middle = (low + high) / 2
        low, high = (low, middle) if len(fill(middle)) == len(costs) else (middle, high)
    return fill(high)
