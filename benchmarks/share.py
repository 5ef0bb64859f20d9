"""How much of a step is Python's."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from llamaloom.ggml.executor import Executor


def python_share(generate: Callable[[], object]) -> float:
    """All of the steps after the prompt's but ggml's computing: inputs, results, sampling, text."""
    compute, wait = Executor.compute, Executor.wait
    starts, ends = list[float](), list[float]()

    def timed_compute(*arguments: Any, **options: Any) -> bool:
        starts.append(time.perf_counter())
        finished = compute(*arguments, **options)
        ends.append(time.perf_counter())
        return finished

    def timed_wait(executor: Executor) -> None:
        """A step that was launched without waiting lasts until the wait for it returns."""
        running = executor._busy and len(ends) == len(starts)
        wait(executor)
        if running and ends:
            ends[-1] = time.perf_counter()

    with mock.patch.multiple(Executor, compute=timed_compute, wait=timed_wait):
        generate()
    return 1 - (sum(ends[1:]) - sum(starts[1:])) / (ends[-1] - ends[0])
