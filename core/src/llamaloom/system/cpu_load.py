"""How many CPUs other programs leave to us.

ggml's threads spin at a barrier after every node. If one of them shares its CPU, all wait out the
other program's time slice, and a step takes many times longer than it would on fewer threads.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil

from .host import usable_cpus

WINDOW_SECONDS = 0.2  # The system counts CPU time in hundredths of a second.
# A CPU that others use for less than this share of the time is worth the stalls.
_TOLERATED_LOAD = 0.45


class Sample(NamedTuple):
    seconds: float
    others_seconds: float
    """The time that other processes have spent on our CPUs."""
    cpus: int


def sample() -> Sample:
    usable = usable_cpus()
    times = (own for cpu, own in enumerate(psutil.cpu_times(percpu=True)) if cpu in usable)
    busy = sum(own.user + own.system + getattr(own, "nice", 0) for own in times)
    return Sample(time.monotonic(), busy - time.process_time(), len(usable))


class CpuLoad:
    """The free CPUs, averaged since the last measurement, which is at least a window ago."""

    def __init__(self, sample: Callable[[], Sample] = sample) -> None:
        self._sample, self._last = sample, sample()
        self._free = self._last.cpus

    def free_cpus(self, now: float) -> int:
        """At least 1. `now` is the monotonic clock's time."""
        if now - self._last.seconds >= WINDOW_SECONDS:
            last, self._last = self._last, self._sample()
            load = (self._last.others_seconds - last.others_seconds) / (now - last.seconds)
            taken = max(0, math.ceil(load - _TOLERATED_LOAD))
            self._free = max(1, self._last.cpus - taken)
        return self._free
