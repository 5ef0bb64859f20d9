"""Fits a model into GPU memory (`-ngl auto`): chooses the slots, the context and each layer's GPU.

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
    kv_cache: Callable[[int, int], int]
    """Given the cells and the slots."""


class Demand(NamedTuple):
    """The KV cache that a model would like on its GPUs, and how far that may shrink."""

    cells: int
    """For all sequences together."""
    context: int
    """The cells of one whole context."""
    least_cells: int
    slots: int
    least_slots: int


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
    slots: int | None = None
    """By default, those of the options, as far as the host's memory goes."""


Needs = Callable[[OffloadChoice], Mapping[Device, int]]


def headroom(room: DeviceMemory, options: DeviceOptions) -> int:
    """The bytes left free for the driver, and for a backend's own scratch memory."""
    if options.fit_target is not None:
        return options.fit_target << 20
    return min(_MAX_HEADROOM, room.total // 10)


class Fitter:
    """Searches for the largest offload that fits the GPUs' free memory.

    `stored` gives each GPU's bytes of weights and KV cache, and `buffers`, which is slow, those of
    compute buffers and of other models. `shares` has the GPUs that take layers, each with any
    --tensor-split share.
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

    def choose(self, demand: Demand, *, layers: int | None) -> tuple[OffloadChoice, list[str]]:
        """The choice and its reasons. Slots go first, then context, then experts, then layers.

        If `layers` is given, they all stay, and the choice may not fit.
        """
        count, moved = self._asked(layers)
        cells, slots = demand.cells, demand.slots
        if self._fits(count, moved, cells, slots):
            return self._arrange(count, moved, cells, slots), []
        # Cells beyond one context serve only concurrent requests, so they go before the slots.
        if demand.least_slots < slots and not self._fits(count, moved, demand.context, slots):
            cells, slots = demand.context, demand.least_slots
        if not self._fits(count, moved, cells, slots):
            steps = range(demand.least_cells, cells, BLOCK)
            cells = _last(steps, lambda n: self._fits(count, moved, n, slots)) or demand.least_cells
        departures: list[str] = []
        if layers is None and not self._fits(count, moved, cells, slots):
            most, moved, departures = self._shed(moved, cells, slots)
            if most is None:  # The CPU has its own limits for the context and the slots.
                on_cpu = (None,) * len(self._sizes)
                return OffloadChoice(on_cpu, moved, cells, op_offload=False), departures[-1:]
            count = most
        more = range(slots + 1, demand.slots + 1)  # They get the room that is left.
        slots = _last(more, lambda n: self._fits(count, moved, cells, n)) or slots

        reasons = []
        if slots < demand.slots:
            reasons.append(
                f"The slots were cut from {demand.slots} to {slots}, to leave room for layers and "
                "context. Set how many requests run at a time with -np."
            )
        if cells < demand.cells:
            reasons.append(
                f"The context was cut from {demand.cells:,} to {cells:,} tokens, to leave room "
                "for layers. Set it with -c."
            )
        return self._arrange(count, moved, cells, slots), reasons + departures

    def as_asked(self, cells: int, slots: int, *, layers: int | None) -> OffloadChoice:
        """The choice that gives nothing up, whether or not it fits."""
        return self._arrange(*self._asked(layers), cells, slots)

    def _asked(self, layers: int | None) -> tuple[int, int]:
        """The number of layers on GPUs, and of those whose experts stay on the CPU."""
        total = len(self._sizes)
        moved = total if self._options.cpu_moe else min(self._options.n_cpu_moe, total)
        return total if layers is None else min(layers, total), moved

    def _shed(self, moved: int, cells: int, slots: int) -> tuple[int | None, int, list[str]]:
        """Leave experts and then layers on the CPU. Return the numbers of `_asked`, and why."""
        total, reasons = len(self._sizes), []
        fits = functools.partial(self._fits, cells=cells, slots=slots)
        if any(size.experts for size in self._sizes[moved:]):
            # A token uses few of the experts, so they lose least by leaving.
            moved = _last(range(total, moved, -1), lambda n: fits(total, n)) or total
            left = sum(bool(size.experts) for size in self._sizes[:moved])
            reasons.append(f"The experts of {left} layers stay on the CPU, for want of room.")
            if fits(total, moved):
                return total, moved, reasons
        most = _last(range(total), lambda n: fits(n, moved))
        fit = f"Only {most} of {total} layers fit" if most else "No layer fits"
        if len(self._shares) > 1 and None not in self._shares.values():
            reasons.append(f"{fit} in the free memory, in the shares of --tensor-split.")
        else:
            reasons.append(f"{fit} in the free memory.")
        return most, moved, reasons

    def _fits(self, count: int, moved: int, cells: int, slots: int) -> bool:
        choice = self._arrange(count, moved, cells, slots)
        return self._within(self._stored(choice)) and self._within(
            self._stored(choice), self._buffers(choice)
        )

    def _within(self, *needs: Mapping[Device, int]) -> bool:
        totals = {gpu: sum(need.get(gpu, 0) for need in needs) for gpu in self._budgets}
        return all(total <= max(self._budgets[gpu], 0) for gpu, total in totals.items())

    def _arrangement(self, count: int, moved: int, cells: int, slots: int) -> OffloadChoice:
        first = len(self._sizes) - count

        def choice(layer_devices: Sequence[Device]) -> OffloadChoice:
            return OffloadChoice((*[None] * first, *layer_devices), moved, cells, slots=slots)

        if len(self._shares) == 1 or None not in self._shares.values():
            return choice(_by_share(count, {gpu: n or 0 for gpu, n in self._shares.items()}))
        costs = [
            size.fixed + (size.experts if number >= moved else 0) + size.kv_cache(cells, slots)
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
