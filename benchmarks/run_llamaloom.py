"""Times llamaloom through its public API. See `workers.Worker`."""

import json
import sys
import time
from typing import Any

from llamaloom import Engine, Llama


def generate(model: Llama, prompt: list[int], steps: int, silent: list[int]) -> float:
    """From the prompt's logits to those `steps` tokens later: sampling and text included."""
    moments = []

    def never_end(_: Any, logits: Any) -> Any:
        moments.append(time.perf_counter())
        logits[silent] = -1e9
        return logits

    model.create_completion(prompt, max_tokens=steps + 1, seed=0, logits_processor=never_end)
    return moments[steps] - moments[0]


def together(engine: Engine, tokens: list[int], steps: int) -> float:
    """A request from each token, from their first tokens to their last."""
    answers = engine.generate([[t] for t in tokens], max_tokens=steps + 1, seed=0, ignore_eos=True)
    return max(answer.timings.generation for answer in answers)


def main() -> None:
    settings = json.loads(input())
    options = {
        "device": "none",
        "lookup": False,  # Text from random tokens repeats itself, which would flatter us.
        "n_ctx": settings["context"],
        "n_threads": settings["threads"],
        **settings["options"],
    }
    started = time.perf_counter()
    if settings["sequences"] > 1:
        engine = Engine(settings["path"], **options)
        print(time.perf_counter() - started, flush=True)
        for test in map(json.loads, sys.stdin):
            print(together(engine, test["tokens"], test["steps"]), flush=True)
        return
    model = Llama(settings["path"], verbose=False, **options)
    loaded = time.perf_counter() - started
    silent = [token for token in range(model.n_vocab) if not model.detokenize([token])]
    print(loaded, flush=True)
    for test in map(json.loads, sys.stdin):
        if test["steps"]:
            seconds = generate(model, test["before"] + test["tokens"], test["steps"], silent)
        else:
            # Its own tokens differ from one test to the next, so only `before` is reused.
            model.create_completion([*test["before"], 0], max_tokens=1)
            started = time.perf_counter()
            model.create_completion(test["before"] + test["tokens"], max_tokens=1)
            seconds = time.perf_counter() - started
        print(seconds, flush=True)


if __name__ == "__main__":
    main()
