"""Times `Engine` with the default samplers, whose top k a GPU picks. See `workers.Worker`."""

import json
import random
import sys
import time
from typing import Any
from unittest import mock

from llamaloom import Engine
from llamaloom.ggml.executor import Executor

_PROMPT = 500


def fill_cache(engine: Engine, context: int) -> float:
    numbers = random.Random(1)
    for _ in range(context // _PROMPT + 2):
        engine.generate(numbers.choices(range(100, 30000), k=_PROMPT), max_tokens=1)
    return 0


def python_share(engine: Engine, steps: int) -> float:
    """All of a streamed step but ggml's computing, and so also the reading of the results."""
    compute, inside, ends = Executor.compute, [], []

    def timed(*arguments: Any, **options: Any) -> bool:
        started = time.perf_counter()
        finished = compute(*arguments, **options)
        ends.append(time.perf_counter())
        inside.append(ends[-1] - started)
        return finished

    engine.generate([7], max_tokens=2, ignore_eos=True)  # Builds the graph for one token.
    with mock.patch.object(Executor, "compute", timed):
        list(engine.stream([8], max_tokens=steps + 1, seed=0, ignore_eos=True))
    return 1 - sum(inside[1:]) / (ends[-1] - ends[0])


def main() -> None:
    settings = json.loads(input())
    started = time.perf_counter()
    engine = Engine(
        settings["path"],
        n_ctx=settings["context"],
        n_threads=settings["threads"],
        **settings["options"],
    )
    print(time.perf_counter() - started, flush=True)
    for number, test in enumerate(map(json.loads, sys.stdin)):
        if test.get("task") == "fill":
            result = fill_cache(engine, settings["context"])
        elif test.get("task") == "share":
            result = python_share(engine, test["steps"])
        else:
            tokens = [100 + number, *test["tokens"][1:]]  # So that none of it is ever cached.
            started = time.perf_counter()
            answer = engine.generate(tokens, max_tokens=test["steps"] + 1, seed=0, ignore_eos=True)
            result = answer.timings.generation if test["steps"] else time.perf_counter() - started
        print(result, flush=True)


if __name__ == "__main__":
    main()
