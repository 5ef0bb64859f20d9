"""Start-up and loading time, Python's share of a step, and peak memory. Linux only."""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from statistics import median

import gguf

from llamaloom import Llama
from llamaloom.config.options import LoadOptions
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.planning.scheduler import make_plan

from . import speed
from .models import SMALL, label, model_path
from .share import python_share

_COMMAND = Path(sys.executable).with_name("llamaloom")
_TOKENS = 576
# The peak that getrusage reports is inherited from the parent; the one in /proc is not.
_PEAK_SCRIPT = f"""
import sys, llamaloom
model = llamaloom.Llama(sys.argv[1], n_ctx=0, n_threads=int(sys.argv[2]), verbose=False)
for length in (512, {_TOKENS}):
    model.create_completion(list(range(100, 100 + length)), max_tokens=1)
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def report(models: Iterable[str], *, threads: int, rounds: int) -> None:
    def row(what: str, unit: str, measure: Callable[[], float]) -> None:
        values = [measure() for _ in range(rounds + 1)][1:]
        spread = f"{min(values):.3g} to {max(values):.3g}"
        print(f"| {what} | {median(values):.3g}{unit} ({spread}) |", flush=True)

    small = model_path(SMALL)
    question = ["run", "-hf", SMALL, "-t", str(threads), "-p", "What is the capital of France?"]
    print("\n| Measure | Median (lowest to highest) |\n|---|---|")
    row("`llamaloom --help`", " s", lambda: _until_output(["--help"]))
    row(f"Process start to first token, {label(SMALL)}", " s", lambda: _until_output(question))
    with tempfile.TemporaryDirectory() as folder:
        vocabulary = _write_vocabulary(Path(folder, "vocabulary.gguf"), 150_000)
        row("Loading 150,000 tokens and their merges", " s", lambda: _load(vocabulary))
    row(f"Python's share of a step, {label(SMALL)}", "%", lambda: _python_share(small, threads))
    for model in models:
        later = functools.partial(_later_than_peer, model, threads)
        row(f"Loading, less llama.cpp's time, {label(model)}", " s", later)
        what = f"Peak memory beyond the file and the KV of {_TOKENS} tokens, {label(model)}"
        print(f"| {what} | {_extra_memory(model_path(model), threads) / 1e6:.0f} MB |", flush=True)


def _later_than_peer(model: str, threads: int) -> float:
    seconds = []
    for name in ("default", "on"):
        with closing(speed.start(speed.Case(model), name, threads)) as worker:
            seconds.append(worker.load_seconds)
    return seconds[0] - seconds[1]


def _until_output(arguments: list[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        [_COMMAND, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as process:
        assert process.stdout
        if not process.stdout.read(1):
            raise SystemExit(f"llamaloom {' '.join(arguments)} printed nothing.")
        seconds = time.perf_counter() - started
        process.kill()
    return seconds


def _write_vocabulary(path: Path, size: int) -> Path:
    letters = "abcdefghijklmnopqrstuvwxyzĠ"
    tokens, merges = list(letters), []
    for index in range(size - len(letters)):
        stem, letter = tokens[index // len(letters)], letters[index % len(letters)]
        tokens.append(stem + letter)
        merges.append(f"{stem} {letter}")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * size)
    writer.add_token_merges(merges)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def _load(vocabulary: Path) -> float:
    started = time.perf_counter()
    Llama(vocabulary, vocab_only=True).tokenize("ready")
    return time.perf_counter() - started


def _python_share(path: Path, threads: int) -> float:
    with Llama(path, n_threads=threads, lookup=False, verbose=False) as model:
        model("A", max_tokens=2)  # Builds the graph for one token, which a model keeps.
        stream = functools.partial(
            model, "Once upon a time, there", max_tokens=129, seed=1, stream=True
        )
        return 100 * python_share(lambda: list(stream()))


def _extra_memory(path: Path, threads: int) -> int:
    command = [sys.executable, "-c", _PEAK_SCRIPT, str(path), str(threads)]
    peak = 1024 * int(subprocess.check_output(command))
    with ModelFile(path) as file:
        cache = make_plan(file, installed_plugins(), LoadOptions()).plan.kv_cache
    per_token = sum(map(cache.attention.bytes_per_token, cache.attentions))
    return peak - path.stat().st_size - _TOKENS * per_token
