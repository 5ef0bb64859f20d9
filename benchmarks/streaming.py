"""A model of experts that is 1.5 times the machine's memory: beside llama.cpp, and per layer."""

import random
import shutil
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from llamaloom.system.host import cache_folder

from .models import FAMILIES, cached
from .random_models import write_random_model
from .workers import Worker, peer_python

_ARCHITECTURE, _SIZES = FAMILIES["Random Qwen3 30B-A3B, 8 layers:Q4_K_M"]
_LAYER_BYTES, _FEW_LAYERS = 380e6, 8
_PROMPT, _STEPS = 1024, 16


def report(*, threads: int, rounds: int) -> None:
    """The engines cannot share the memory, so each runs all its rounds in turn."""
    layers = round(1.5 * psutil.virtual_memory().total / _LAYER_BYTES)
    large, small = _model(layers), _model(_FEW_LAYERS)
    measure = partial(_rates, threads=threads, rounds=rounds)
    ours, in_memory = (measure(sys.executable, "run_llamaloom.py", p, {}) for p in (large, small))
    mapped = {"flash_attn": True, "repack": False}  # Repacking would exhaust its memory.
    [peer] = measure(peer_python(), "run_llama_cpp.py", large, mapped, prompt=False)
    share = ours[1] * layers / (in_memory[1] * _FEW_LAYERS)
    print(f"\n{layers} layers, {large.stat().st_size / 1e9:.1f} GB")
    print(f"Generation: {ours[0]:.2f} tokens a second, llama.cpp {peer:.2f}: {ours[0] / peer:.2f}")
    print(f"Prompt: {ours[1]:.1f} tokens a second, {share:.0%} of a layer's speed in memory")


def _model(layers: int) -> Path:
    def write(path: Path) -> None:
        needed, free = 1.1 * layers * _LAYER_BYTES, shutil.disk_usage(path.parent).free
        if needed > free:
            raise SystemExit(f"This needs {needed / 1e9:.0f} GB of disk in {cache_folder()}.")
        settings = _SIZES | {"layers": layers, "context_length": 4096, "epsilon": 1e-6}
        write_random_model(path, _ARCHITECTURE, settings | {"vocab_size": 32000}, "Q4_K_M")

    return cached(f"Random experts, {layers} layers:Q4_K_M", write)


def _rates(
    python: Path | str,
    script: str,
    path: Path,
    options: dict[str, bool],
    *,
    threads: int,
    rounds: int,
    prompt: bool = True,
) -> list[float]:
    """Generation's rate and then a prompt's, after a warm-up that fills the memory."""
    tokens = partial(random.Random(0).choices, range(100, 30000))
    settings = {"path": str(path), "threads": threads, "context": _PROMPT + 1, "sequences": 1}
    with closing(Worker(python, script, options=options, **settings)) as worker:
        worker.ask(before=[], tokens=tokens(k=64), steps=2)
        seconds = [worker.ask(before=[], tokens=tokens(k=1), steps=_STEPS) for _ in range(rounds)]
        rates = [_STEPS / median(seconds)]
        if prompt:
            rates.append(_PROMPT / worker.ask(before=[], tokens=tokens(k=_PROMPT), steps=0))
        return rates
