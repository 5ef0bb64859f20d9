"""What a LoRA adapter of rank 16, on every matrix of the blocks, takes of the speed."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import numpy as np

from llamaloom import Engine
from llamaloom.modelfile import ModelFile

from .http import serving
from .models import label, model_path
from .programs import peer_program

_RANK, _STEPS, _PROMPT = 16, 24, 128


def report(models: Sequence[str], *, threads: int, rounds: int) -> None:
    print("\n| Model | Test | Share of our speed that is kept | With it, over llama.cpp |")
    print("|---|---|---|---|")
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            _write_adapter(model_path(model), lora := Path(folder) / "lora.gguf")
            asyncio.run(_compare(model, lora, threads, 5 * rounds))


def _write_adapter(model: Path, path: Path) -> None:
    chance = np.random.default_rng(0)
    with ModelFile(model) as file:
        writer = gguf.GGUFWriter(path, file.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", _RANK)
    for name, tensor in file.tensors.items():
        if name.startswith("blk.") and len(tensor.shape) == 2:
            for side, shape in ("a", (_RANK, tensor.shape[1])), ("b", (tensor.shape[0], _RANK)):
                writer.add_tensor(f"{name}.lora_{side}", chance.normal(0, 0.01, shape).astype("f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


async def _compare(model: str, lora: Path, threads: int, turns: int) -> None:
    """Each gives the seconds of a prompt and of the steps after it."""
    path, peer = model_path(model), [str(peer_program("llama-server"))]
    flags = "-m", path, "--lora", lora, "-t", threads, "-c", 1024, "-np", 1, "-fa"
    times: dict[str, list[tuple[float, float]]] = {"with": [], "without": [], "on": [], "off": []}
    with Engine(path, lora=lora, n_threads=threads, lookup=False) as engine:
        async with serving(peer, *flags, "on") as on, serving(peer, *flags, "off") as off:
            for turn in range(turns + 1):
                prompt = random.Random(turn).choices(range(100, 30000), k=_PROMPT)
                options: dict[str, Any] = {"max_tokens": _STEPS + 1, "ignore_eos": True}
                for way in list(times)[:: -1 if turn % 2 else 1]:
                    time.sleep(0.2)
                    if address := {"on": on, "off": off}.get(way):
                        reply = await address.call("/completion", options | {"prompt": prompt})
                        spent = json.loads(reply.body)["timings"]
                        times[way].append((spent["prompt_ms"] / 1e3, spent["predicted_ms"] / 1e3))
                    else:
                        chosen = {0: way == "with"}
                        own = engine.generate(prompt, n=1, lora=chosen, **options)[0].timings
                        times[way].append((own.prompt, own.generation))
    for part, test in enumerate(("prompt", "generation")):
        ours, plain, *theirs = ([one[part] for one in each[1:]] for each in times.values())
        cells = (_spread(other, ours) for other in (plain, min(theirs, key=median)))
        print(f"| {label(model)} | {test} | {' | '.join(cells)} |", flush=True)


def _spread(above: Sequence[float], below: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
