"""Tokens a second for a prompt and for generation, as a ratio to llama.cpp."""

import itertools
import math
import random
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from statistics import median

from llamaloom.ggml.types import TYPES_BY_NAME
from llamaloom.modelfile import ModelFile

from .machine import Limits
from .models import (
    FAMILIES,
    LARGE,
    MEDIUM,
    RANDOM,
    RANDOM_LATENT,
    SMALL,
    as_quant,
    label,
    model_path,
)
from .workers import Worker, peer_python

PROMPT, STEPS = 512, 64
_OURS: dict[str, dict[str, object]] = {
    "default": {},
    "not expanded": {"expand_weights": False},
    "ggml, flash on": {"kernels": False, "flash_attn": True},
    "ggml, flash off": {"kernels": False, "flash_attn": False},
}
PEERS = ("on", "off")
"""Of flash attention. The name of each setting of the peer starts with one."""


@dataclass(frozen=True)
class Case:
    model: str
    depth: int = 0
    sequences: int = 1
    prompt: int = PROMPT
    shrinks: bool = False
    """The prompt is a token shorter in each round, so that no graph serves twice."""
    cache: str = "f16"
    """The KV cache's type."""


_QUANTS = ("Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0", "IQ4_XS", "Q3_K_M", "Q2_K")
CASES = [
    *(Case(as_quant(LARGE, quant)) for quant in _QUANTS),
    Case(SMALL),
    Case(MEDIUM),
    Case(SMALL, depth=4096),
    Case(LARGE, sequences=8),
    Case(RANDOM),
    *map(Case, FAMILIES),
    Case(RANDOM_LATENT, depth=4096),
]


def report(cases: Iterable[Case], limits: Limits, *, threads: int, rounds: int, ggml: bool) -> None:
    print("\n| Model | Test | llamaloom | llama.cpp | Ratio (lowest to highest) | Of the limit |")
    print("|---|---|---|---|---|---|")
    for case in cases:
        ours = ["default", *(name for name in _OURS if ggml and name.startswith("ggml"))]
        peers = PEERS if case.cache == "f16" else ["on"]  # Only flash attention takes the others.
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(closing(start(case, name, threads)))
                for name in (*ours, *peers)
            }
            for steps in (0, STEPS) if case.sequences == 1 else (STEPS,):
                rates = alternate(workers, case, steps=steps, rounds=rounds)
                for name in ours:
                    _print_row(case, steps, name, rates, limits)


def start(case: Case, name: str, threads: int, peer: str | None = None) -> Worker:
    settings = {
        "path": str(model_path(case.model)),
        "threads": threads,
        "context": (case.depth + PROMPT + 1) if case.sequences == 1 else 256 * case.sequences,
        "sequences": case.sequences,
    }
    if name in _OURS:
        options = _OURS[name] | {"cache_type_k": case.cache, "cache_type_v": case.cache}
        return Worker(sys.executable, "run_llamaloom.py", options=options, **settings)
    options = {"flash_attn": name == "on", "cache": TYPES_BY_NAME[case.cache.upper()].id}
    return Worker(peer or peer_python(), "run_llama_cpp.py", options=options, **settings)


def alternate(
    workers: dict[str, Worker], case: Case, *, steps: int, rounds: int
) -> dict[str, list[float]]:
    """Each worker's rate in each round, after a short warm-up. The order reverses every round.

    A setting of the peer that is over a tenth behind another in every round so far drops out.
    """
    numbers = random.Random(0)
    before = numbers.choices(range(100, 30000), k=case.depth)
    for worker in workers.values():
        worker.ask(before=before, tokens=[99] * case.sequences, steps=2)
    rates: dict[str, list[float]] = {name: [] for name in workers}
    for number in range(rounds):
        length = case.prompt - case.shrinks * (number + 1)
        tokens = numbers.choices(range(100, 30000), k=case.sequences if steps else length)
        for name in reversed(rates) if number % 2 else rates:
            seconds = workers[name].ask(before=before, tokens=tokens, steps=steps)
            rates[name].append((steps * case.sequences or length) / seconds)
        for slow, fast in itertools.permutations(_peers(rates), 2):
            if {slow, fast} <= rates.keys() and 1.1 * max(rates[slow]) < min(rates[fast]):
                del rates[slow]
    return rates


def compared(rates: dict[str, list[float]], name: str) -> str:
    """Two cells: the peer's rate at its better setting, and the ratio to it."""
    best = max(_peers(rates), key=lambda flash: median(rates[flash]))
    ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[best], strict=True)]
    return (
        f"{median(rates[best]):.1f} (flash {best}) "
        f"| **{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def _peers(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.startswith(PEERS)]


def _print_row(
    case: Case, steps: int, name: str, rates: dict[str, list[float]], limits: Limits
) -> None:
    test = f"generate {steps}" if steps else f"prompt {PROMPT}"
    test += f" at depth {case.depth}" if case.depth else ""
    test += f", {case.cache} KV cache" if case.cache != "f16" else ""
    test += f" in {case.sequences} sequences" if case.sequences > 1 else ""
    setting = "" if name == "default" else f" ({name})"
    print(
        f"| {label(case.model)} | {test} | {median(rates[name]):.1f}{setting} "
        f"| {compared(rates, name)} | {_share(case, steps, median(rates[name]), limits)} |",
        flush=True,
    )


def _share(case: Case, steps: int, rate: float, limits: Limits) -> str:
    """The weights' work alone, as a share of the limit that is nearer."""
    with ModelFile(model_path(case.model)) as file:
        used = [tensor for name, tensor in file.tensors.items() if name.startswith("blk.")]
        if steps:
            used.append(file.tensors.get("output.weight") or file.tensors["token_embd.weight"])
        prefix = f"{file.metadata['general.architecture']}.expert_"
        share = file.metadata.get(f"{prefix}used_count", 1) / file.metadata.get(f"{prefix}count", 1)
    active = [(tensor, share if len(tensor.shape) == 3 else 1) for tensor in used]
    passes = rate / (case.sequences if steps else PROMPT)
    read = sum(tensor.nbytes * (part if steps else 1) for tensor, part in active)
    shares = {
        "bandwidth": passes * read / limits.bandwidth,
        "integer peak": rate
        * sum(math.prod(t.shape) * part for t, part in active)
        / limits.integer,
    }
    nearer = max(shares, key=shares.__getitem__)
    return f"{shares[nearer]:.0%} of {nearer}"
