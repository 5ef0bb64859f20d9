"""Generation with an MTP layer that is built to be right at a set rate, against plain generation.

The model has random weights of published widths, and walks a fixed cycle of tokens: each one's
embedding outweighs all that the blocks add, and the output maps it to the next. The MTP layer
passes the embedding on, except that a flag in some makes it name a decoy, as confidently.
"""

import functools
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom import Engine
from llamaloom.ggml.types import quantize
from llamaloom.modelfile import ModelFile

from .models import FAMILIES, cached
from .random_models import write_random_model

_, QWEN = FAMILIES["Random Qwen3.5 2B:Q4_K_M"]
RATE, _TOKENS, _CYCLE, _SCALE = 0.85, 128, 200, 100
_ENDS = {"common": 90000, "any": QWEN["vocab_size"]}
"""Qwen's tokenizer gives nearly all of an English text or a program ids below the first."""


def cycle_of(end: int) -> NDArray[np.int64]:
    """Its tokens, which are below `end` and not special, and then the decoy."""
    return 3 + np.random.default_rng(0).choice(end - 3, _CYCLE + 1, replace=False)


def write_model(path: Path, sizes: dict[str, Any], cycle: NDArray[np.int64], rate: float) -> None:
    settings = sizes | {"layers": sizes["layers"] + 1, "draft_layers": 1}
    settings |= {"context_length": 32768, "epsilon": 1e-6}
    write_random_model(path, "qwen35", settings, "Q4_K_M", mtp=True)
    random, width = np.random.default_rng(0), sizes["width"]
    vectors, flag = random.standard_normal((len(cycle), width)), 0.3 * width**0.5
    vectors[:, 0] = 0
    flagged = vectors.copy()
    for start in range(0, _CYCLE, 20):
        flagged[start + random.choice(20, round(20 * (1 - rate)), replace=False), 0] = flag
    passing = np.eye(width, 2 * width)
    passing[:, 0] = 10 * vectors[-1] / flag
    rows: dict[str, tuple[Any, NDArray[np.float64]]] = {
        "token_embd": (cycle, _SCALE * flagged),
        "output": ([*np.roll(cycle[:-1], -1), cycle[-1]], 20 * vectors / width),
        f"blk.{sizes['layers']}.nextn.eh_proj": (range(width), _SCALE * passing),
    }
    with ModelFile(path) as file:
        tensors = file.tensors
    for name, (which, values) in rows.items():
        tensor = tensors[f"{name}.weight"]
        shape = tensor.shape[0], tensor.nbytes // tensor.shape[0]
        stored = np.memmap(path, np.uint8, "r+", tensor.offset, shape)
        stored[which] = quantize(values.astype(np.float32), tensor.type).reshape(len(values), -1)
        stored.flush()


def report(*, threads: int, rounds: int) -> None:
    print(f"\nRandom Qwen3.5 2B Q4_K_M, with an MTP layer that is right at {RATE:.0%}")
    print("\n| Tokens | Plain, tokens/s | With MTP | Accepted | Ratio |\n|---|---|---|---|---|")
    for name, end in _ENDS.items():
        cycle = cycle_of(end)
        write = functools.partial(write_model, sizes=QWEN, cycle=cycle, rate=RATE)
        path = cached(f"Random Qwen3.5 2B, MTP of {name} tokens", write)
        print(f"| {name} | {compare(path, cycle, threads=threads, rounds=rounds)} |", flush=True)


def compare(path: Path, cycle: NDArray[np.int64], *, threads: int, rounds: int) -> str:
    """The first round is not counted. In it the engine measures what steps cost."""
    walk = cycle[:-1].tolist() * 2
    options: dict[str, Any] = {"n_threads": threads, "n_ctx": 2048, "lookup": False}
    rates: list[list[float]] = [[], []]
    with Engine(path, mtp=False, **options) as plain, Engine(path, **options) as drafting:
        for turn in range(1 + rounds):
            start = 37 * turn % _CYCLE
            prompt, expected = walk[start : start + 32], walk[start + 32 :][:_TOKENS]
            for engine, own in zip((plain, drafting), rates, strict=True):
                answer = engine.generate(prompt, max_tokens=_TOKENS, temperature=0)
                if answer.tokens != expected:
                    raise SystemExit("The model has left its cycle.")
                own.append(_TOKENS / answer.timings.generation)
    ratios = [fast / slow for slow, fast in zip(*rates, strict=True)][1:]
    speeds = " | ".join(f"{median(own[1:]):.1f}" for own in rates)
    accepted = f"{answer.usage.accepted_tokens} of {answer.usage.drafted_tokens}"
    return f"{speeds} | {accepted} | {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
