"""The model tools' time and memory beside llama.cpp's, each as a whole process. Linux only."""

import math
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import median

from llamaloom import tools
from llamaloom.hub.fetch import fetch_checkpoint

from .models import as_quant, label, model_path
from .programs import peer_program, peer_source
from .tool_files import scratch

Command = list[object]
_OURS = [sys.executable, "-m", "llamaloom"]
_CHUNKS = 4
# A child's peak memory starts at its parent's, so the parent is a small one.
_MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
sys.exit(done.returncode and done.stderr.decode(errors="replace")[-2000:])
"""


def report(models: Iterable[str], *, threads: int, rounds: int) -> None:
    columns = "Model", "Tool", "Our seconds", "llama.cpp's", "Ratio", "Our peak MB", "llama.cpp's"
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for model in models:
        with scratch() as folder:
            for name, ours, peers in _cases(model, folder, threads):
                cells = _compare([ours, *peers], folder, rounds)
                print(f"| {label(model).split()[0]} | {name} | {' | '.join(cells)} |", flush=True)
        tensors = tools.inspect(model_path(as_quant(model, "F16"))).tensors
        bound = 12 * max(math.prod(tensor.shape) for tensor in tensors) / 1e6 + 300
        print(f"| | The bound on writing's memory | | | | {bound:.0f} | |")


def _cases(model: str, folder: Path, threads: int) -> Iterator[tuple[str, Command, list[Command]]]:
    """Our command, and the peer's at each of its settings."""
    repo, out = model.partition(":")[0], folder / "out.gguf"
    checkpoint = fetch_checkpoint(repo, revision=None, token=None, offline=False, progress=True)
    exact, script = model_path(as_quant(model, "F16")), peer_source() / "convert_hf_to_gguf.py"
    for kind in "bf16", "q8_0":
        flags = checkpoint, "--outtype", kind, "--outfile", out
        ours = [*_OURS, "convert", *flags, "-t", threads]
        yield f"convert to {kind.upper()}", ours, [[sys.executable, script, *flags]]
    for kind in "Q8_0", "Q4_K_M":
        rest = exact, out, kind, threads
        peer = peer_program("llama-quantize")
        yield f"quantize to {kind}", [*_OURS, "quantize", *rest], [[peer, *rest]]
    for kind in "F16", "Q4_K_M":
        for tool in "perplexity", "imatrix":
            shared = ["-m", model_path(as_quant(model, kind)), "-f", folder / "text.txt"]
            shared += ["-c", 512, "--chunks", _CHUNKS, "-t", threads]
            shared += ["-o", out] if tool == "imatrix" else ["--no-warmup"]
            peer = peer_program(f"llama-{tool}")
            peers = [[peer, *shared, "-fa", flash] for flash in ("on", "off")]
            yield f"{tool} of {kind}", [*_OURS, tool, *shared], peers


def _compare(commands: list[Command], folder: Path, rounds: int) -> list[str]:
    """Only the fastest of the peer's commands runs again after the first round."""
    runs: dict[int, list[tuple[float, float]]] = {number: [] for number in range(len(commands))}
    for turn in range(rounds):
        for number in sorted(runs, reverse=bool(turn % 2)):
            command = [sys.executable, "-c", _MEASURE, *map(str, commands[number])]
            seconds, peak = map(float, subprocess.check_output(command).split())
            runs[number].append((seconds, peak))
            (folder / "out.gguf").unlink(missing_ok=True)
        best = min(runs.keys() - {0}, key=runs.__getitem__)
        runs = {0: runs[0], best: runs[best]}
    ratios = [theirs[0] / ours[0] for ours, theirs in zip(*runs.values(), strict=True)]
    return [
        *(f"{median(seconds for seconds, _ in one):.1f}" for one in runs.values()),
        f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
        *(f"{max(peak for _, peak in one) / 1e6:.0f}" for one in runs.values()),
    ]
