"""Generation beside other work: the default threads, as a share of the best fixed count."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from statistics import median

from . import speed
from .models import label

_STEPS = 128
_SITUATIONS = {  # The number of busy loops, and of engines.
    "nothing": (0, 1),
    "one busy loop": (1, 1),
    "two busy loops": (2, 1),
    "another engine": (0, 2),
}


def report(model: str, *, threads: int, rounds: int) -> None:
    counts = [0, *range(1, threads + 1)]
    fixed = " | ".join(f"-t {count}" for count in counts[1:])
    print(f"\n| {label(model)}, beside | Default | {fixed} | Share |")
    print("|---" * (len(counts) + 2) + "|")
    for name, (loops, engines) in _SITUATIONS.items():
        rates = _rates(model, counts, loops=loops, engines=engines, rounds=rounds)
        cells = " | ".join(f"{rate:.1f}" for rate in rates)
        print(f"| {name} | {cells} | **{rates[0] / max(rates[1:]):.2f}** |", flush=True)


def _rates(model: str, counts: list[int], *, loops: int, engines: int, rounds: int) -> list[float]:
    """Each count's median rate in the slowest engine. One ten times behind has only a trial."""
    with ExitStack() as stack:
        for _ in range(loops):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        pool, case = stack.enter_context(ThreadPoolExecutor(engines)), speed.Case(model)
        groups = {
            n: [
                stack.enter_context(closing(speed.start(case, "default", n)))
                for _ in range(engines)
            ]
            for n in counts
        }

        def rate(count: int, steps: int) -> float:
            asked = pool.map(lambda w: w.ask(before=[], tokens=[99], steps=steps), groups[count])
            return steps / float(max(asked))

        trial = {count: rate(count, 8) for count in counts}
        rates: dict[int, list[float]] = {count: [] for count in counts}
        for number in range(rounds):
            for count in reversed(counts) if number % 2 else counts:
                if count == 0 or 10 * trial[count] > max(trial.values()):
                    rates[count].append(rate(count, _STEPS))
        return [median(rates[count] or [trial[count]]) for count in counts]
