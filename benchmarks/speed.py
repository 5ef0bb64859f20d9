"""Tokens a second for a prompt and for generation, as a ratio to llama.cpp."""

import random
import sys
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from .models import LARGE, SMALL, label, model_path
from .workers import Worker

PROMPT, STEPS = 512, 64


@dataclass(frozen=True)
class Case:
    model: str
    depth: int = 0


CASES = [Case(SMALL), Case(LARGE)]


def report(
    cases: Iterable[Case], *, peer: Path, threads: int, rounds: int, attention: bool
) -> None:
    ours: dict[str, dict[str, bool]] = {"default": {}}
    if attention:
        ours |= {"flash on": {"flash_attn": True}, "flash off": {"flash_attn": False}}
    print(
        "\n| Model | Test | llamaloom, tokens/s | llama.cpp, tokens/s | Ratio (lowest to highest) |"
    )
    print("|---|---|---|---|---|")
    for case in cases:
        shared = {
            "path": str(model_path(case.model)),
            "threads": threads,
            "context": case.depth + PROMPT + 1,
        }
        with ExitStack() as stack:

            def start(python: Path | str, script: str, options: dict[str, bool]) -> Worker:
                worker = Worker(python, script, options=options, **shared)  # noqa: B023
                return stack.enter_context(closing(worker))

            workers = {name: start(sys.executable, "run_llamaloom.py", ours[name]) for name in ours}
            for name in ("on", "off"):
                workers[name] = start(peer, "run_llama_cpp.py", {"flash_attn": name == "on"})
            for steps in (0, STEPS):
                rates = _alternate(workers, depth=case.depth, steps=steps, rounds=rounds)
                for name in ours:
                    _print_row(case, steps, name, rates)


def _alternate(
    workers: dict[str, Worker], *, depth: int, steps: int, rounds: int
) -> dict[str, list[float]]:
    """Each worker's rate in each round, after one to warm up. The order reverses every round."""
    numbers = random.Random(0)
    before = numbers.choices(range(100, 30000), k=depth)
    rates: dict[str, list[float]] = {name: [] for name in workers}
    for number in range(rounds + 1):
        tokens = numbers.choices(range(100, 30000), k=1 if steps else PROMPT)
        for name in reversed(workers) if number % 2 else workers:
            seconds = workers[name].ask(before=before, tokens=tokens, steps=steps)
            rates[name].append((steps or PROMPT) / seconds)
    return {name: measured[1:] for name, measured in rates.items()}


def _print_row(case: Case, steps: int, name: str, rates: dict[str, list[float]]) -> None:
    best = max(("on", "off"), key=lambda flash: median(rates[flash]))
    ratios = [ours / theirs for ours, theirs in zip(rates[name], rates[best], strict=True)]
    test = f"generate {steps}" if steps else f"prompt {PROMPT}"
    test += f" at depth {case.depth}" if case.depth else ""
    setting = "" if name == "default" else f" ({name})"
    print(
        f"| {label(case.model)} | {test} | {median(rates[name]):.1f}{setting} "
        f"| {median(rates[best]):.1f} (flash {best}) "
        f"| **{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f}) |",
        flush=True,
    )
