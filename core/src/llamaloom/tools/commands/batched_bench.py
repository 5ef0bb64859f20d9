"""Measures requests that run together through `Engine`, sampling included."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...api import Engine
from ...memory import PAGE_SIZE


@dataclass(frozen=True)
class BatchedBenchCase:
    """One benchmark case: prompt length, generated tokens and concurrent requests."""

    prompt: int
    generate: int
    requests: int
    shared: bool

    @property
    def prompt_tokens(self) -> int:
        return self.prompt * (1 if self.shared else self.requests)

    @property
    def room(self) -> int:
        """The context in which no request has to wait."""
        return self.prompt_tokens + self.requests * (self.generate + 3 * PAGE_SIZE)


def run_test(engine: Engine, test: BatchedBenchCase) -> dict[str, Any]:
    """The result, under llama-batched-bench's field names.

    The prompts run first. The same requests then start from the cache, so that all generate in
    step. `t_hit` is the time to one such request's first token.
    """
    shape = 1 if test.shared else test.requests, test.prompt
    prompts = np.random.default_rng().integers(engine._model.vocab_size, size=shape).tolist()
    engine.generate([0, 0], max_tokens=2, ignore_eos=True)

    def timed(some: list[list[int]], tokens: int) -> float:
        started = time.perf_counter()
        engine.generate(some, max_tokens=tokens, ignore_eos=True)
        return time.perf_counter() - started

    prefill = timed(prompts, 1)
    hit = timed(prompts[:1], 1)
    decode = timed(prompts * (test.requests if test.shared else 1), test.generate)
    generated = test.generate * test.requests
    return {
        "is_pp_shared": int(test.shared),
        "pp": test.prompt,
        "tg": test.generate,
        "pl": test.requests,
        "n_kv": test.prompt_tokens + generated,
        "t_pp": prefill,
        "speed_pp": test.prompt_tokens / prefill,
        "t_tg": decode,
        "speed_tg": generated / decode,
        "t": prefill + decode,
        "speed": (test.prompt_tokens + generated) / (prefill + decode),
        "t_hit": hit,
    }
