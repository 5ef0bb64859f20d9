"""Times llamaloom, through its public API for all but several sequences. See `workers.Worker`."""

import json
import sys
import time
from typing import Any

import numpy as np

from llamaloom import Llama
from llamaloom.engine.sampling import SamplerChain, configure_samplers
from llamaloom.hookspecs import SamplerContext
from llamaloom.memory import Batch


def generate(model: Llama, prompt: list[int], steps: int, silent: list[int]) -> float:
    """From the prompt's logits to those `steps` tokens later: sampling and text included."""
    moments = []

    def never_end(_: Any, logits: Any) -> Any:
        moments.append(time.perf_counter())
        logits[silent] = -1e9
        return logits

    model.create_completion(prompt, max_tokens=steps + 1, seed=0, logits_processor=never_end)
    return moments[steps] - moments[0]


def together(model: Llama, tokens: list[int], steps: int) -> float:
    """Continue a sequence from each token. No public API does so yet."""
    loaded, rows = model._model, range(len(tokens))
    context = SamplerContext(loaded.tokenizer, [], np.random.default_rng(0))
    choose = SamplerChain(configure_samplers(loaded.plugins, {}), context)
    for sequence in rows:
        loaded.runner.pages.truncate(sequence, 0)
    for position in range(steps + 1):
        logits = loaded.runner.run(Batch(tokens, [position] * len(rows), rows, rows))
        tokens = list(map(choose, logits))
        if position == 0:
            started = time.perf_counter()
    return time.perf_counter() - started


def main() -> None:
    settings = json.loads(input())
    started = time.perf_counter()
    model = Llama(
        settings["path"],
        n_ctx=settings["context"],
        n_threads=settings["threads"],
        verbose=False,
        **settings["options"],
    )
    loaded = time.perf_counter() - started
    silent = [token for token in range(model.n_vocab) if not model.detokenize([token])]
    print(loaded, flush=True)
    for line in sys.stdin:
        test = json.loads(line)
        if settings["sequences"] > 1:
            seconds = together(model, test["tokens"], test["steps"])
        elif test["steps"]:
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
