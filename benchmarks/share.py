"""How much of a step is Python's."""

import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from llamaloom.ggml.executor import Executor


def python_share(generate: Callable[[], object]) -> float:
    """All of the steps after the prompt's but ggml's computing: inputs, results, sampling, text."""
    compute, inside, ends = Executor.compute, [], []

    def timed(*arguments: Any, **options: Any) -> bool:
        started = time.perf_counter()
        finished = compute(*arguments, **options)
        ends.append(time.perf_counter())
        inside.append(ends[-1] - started)
        return finished

    with mock.patch.object(Executor, "compute", timed):
        generate()
    return 1 - sum(inside[1:]) / (ends[-1] - ends[0])
