"""Times `Engine` with the default samplers, whose top k a GPU picks. See `workers.Worker`."""

import json
import random
import sys
import time
from typing import Any

from llamaloom import Engine

from .run_llamaloom import together
from .share import python_share

_PROMPT = 500


def fill_cache(engine: Engine, context: int) -> float:
    numbers = random.Random(1)
    for _ in range(context // _PROMPT + 2):
        engine.generate(numbers.choices(range(100, 30000), k=_PROMPT), max_tokens=1)
    return 0


def streamed_share(engine: Engine, steps: int) -> float:
    # A prompt of one token builds the graph that the steps use.
    engine.generate([7], max_tokens=2, ignore_eos=True)
    options: dict[str, Any] = {"max_tokens": steps + 1, "seed": 0, "ignore_eos": True}
    return python_share(lambda: list(engine.stream([8], **options)))


def main() -> None:
    settings = json.loads(input())
    started = time.perf_counter()
    engine = Engine(
        settings["path"],
        n_ctx=settings["context"],
        n_threads=settings["threads"],
        lookup=False,  # Text from random tokens repeats itself, which would flatter us.
        **settings["options"],
    )
    print(time.perf_counter() - started, flush=True)
    for number, test in enumerate(map(json.loads, sys.stdin)):
        if test.get("task") == "fill":
            result = fill_cache(engine, settings["context"])
        elif test.get("task") == "share":
            result = streamed_share(engine, test["steps"])
        elif test["steps"] and len(test["tokens"]) > 1:
            result = together(engine, test["tokens"], test["steps"])
        else:
            tokens = [100 + number, *test["tokens"][1:]]  # So that none of it is ever cached.
            started = time.perf_counter()
            answer = engine.generate(tokens, max_tokens=test["steps"] + 1, seed=0, ignore_eos=True)
            result = answer.timings.generation if test["steps"] else time.perf_counter() - started
        print(result, flush=True)


if __name__ == "__main__":
    main()
