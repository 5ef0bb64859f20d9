"""Time and memory at the usual size of a job, and at ten times that. Linux only."""

import asyncio
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from llamaloom import Engine

from .models import label, model_path
from .random_models import Sizes, write_random_llama

_USUAL = {"prompt": 512, "batch": 32, "queue": 256}
"""The tokens of one prompt, the prompts of one call, and the calls that wait together."""
_TINY = Sizes(layers=1, width=64, hidden=64, heads=1, kv_heads=1, vocabulary=512, gain=1.2)


def report(models: Iterable[str], *, threads: int, rounds: int) -> None:
    print("\n| Model | Job | Seconds | At ten times | Added MB | At ten times |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        # Its arithmetic is too little to hide the engine's own work.
        write_random_llama(tiny := Path(folder, "tiny.gguf"), _TINY, "F16")
        for name, path in [*((label(m), model_path(m)) for m in models), ("One layer", tiny)]:
            for job, size in _USUAL.items():
                runs = [
                    [
                        *_measured(path, job, size, threads),
                        *_measured(path, job, 10 * size, threads),
                    ]
                    for _ in range(rounds)
                ]
                seconds, memory, longer, more = map(median, zip(*runs, strict=True))
                cells = f"{seconds:.3g} | {longer:.3g} | {memory:.0f} | {more:.0f}"
                print(f"| {name} | A {job} of {size} | {cells} |", flush=True)


def _measured(*arguments: object) -> list[float]:
    command = [sys.executable, "-m", __name__, *map(str, arguments)]
    return list(map(float, subprocess.check_output(command).split()))


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1000


def _run(engine: Engine, job: str, size: int) -> None:
    def prompt(length: int) -> list[int]:
        return random.choices(range(10, 500), k=length)

    async def queue() -> None:
        calls = (engine.agenerate(prompt(4), max_tokens=2, ignore_eos=True) for _ in range(size))
        await asyncio.gather(*calls)

    if job == "prompt":
        engine.generate(prompt(size), max_tokens=1)
    elif job == "batch":
        engine.generate([prompt(16) for _ in range(size)], max_tokens=8, ignore_eos=True)
    else:
        asyncio.run(queue())


if __name__ == "__main__":
    model, job, size, threads = sys.argv[1:]
    random.seed(0)
    with Engine(model, n_ctx=8192, n_threads=int(threads)) as engine:
        _run(engine, job, 2)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, started = _megabytes("VmRSS"), time.perf_counter()
        _run(engine, job, int(size))
        print(time.perf_counter() - started, _megabytes("VmHWM") - before)
