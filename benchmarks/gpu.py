"""Times a GPU beside llama.cpp, and our CPU kernels on many threads. It needs no network."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from statistics import median
from typing import Any

import psutil

from llamaloom.config.options import DeviceOptions
from llamaloom.errors import LlamaloomError
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.planning.devices import open_machine

from .models import FAMILIES, RANDOM, RANDOM_SMALL, label, model_path
from .speed import PEERS, PROMPT, STEPS, Case, alternate, compared, start
from .workers import Worker

_CONTEXT = 16384
_SHORT, _LONG, _SEQUENCES = 64, 2048, 32
_SETTLE_SECONDS = 0.02  # No threads spin.
_PEERS: dict[str, dict[str, Any]] = {
    "on": {"flash_attn": True},
    "on, streams": {"flash_attn": True, "environment": {"GGML_CUDA_GRAPH_OPT": "1"}},
    "off": {"flash_attn": False},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("part", choices=("speed", "families", "threads"))
    add("--peer", required=True, help="a Python with llama-cpp-python, built for the same GPU")
    add("--device", default="CUDA0")
    add("-m", "--model", action="append", help="default: random weights in published shapes")
    add("-c", "--context", type=int, default=_CONTEXT, help="tokens that the prefix cache fills")
    add("-n", "--steps", type=int, default=STEPS, help="tokens to generate")
    add("-r", "--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "threads":
        _print_header(f"{psutil.cpu_count(logical=False)} cores")
        for model in arguments.model or [RANDOM_SMALL]:
            _report_threads(model, arguments)
        return
    try:
        gpus = open_machine(installed_plugins(), DeviceOptions(device=[arguments.device])).gpus
    except LlamaloomError as error:
        raise SystemExit(str(error)) from None
    _print_header(", ".join(gpu.description for gpu in gpus))
    for model in arguments.model or ([RANDOM] if arguments.part == "speed" else FAMILIES):
        _report_gpu(model, arguments)


def _print_header(hardware: str) -> None:
    print(f"\n{hardware}\n")
    print("| Model | Test | llamaloom | llama.cpp | Ratio (lowest to highest) |")
    print("|---|---|---|---|---|")


def _print_row(model: str, test: str, rates: dict[str, list[float]]) -> None:
    cells = f"{test} | {median(rates['ours']):.1f} | {compared(rates, 'ours')}"
    print(f"| {label(model)} | {cells} |", flush=True)


def _report_threads(model: str, arguments: argparse.Namespace) -> None:
    """On the CPU alone, from the most threads to the fewest."""
    case = Case(model)
    for threads in (n for n in (16, 8, 4, 2, 1) if n <= psutil.cpu_count()):
        with ExitStack() as stack:
            workers = {"ours": stack.enter_context(closing(start(case, "default", threads)))}
            for name in PEERS:
                peer = start(case, name, threads, arguments.peer)
                workers[name] = stack.enter_context(closing(peer))
            for test, steps in (f"prompt of {PROMPT}", 0), ("generation", arguments.steps):
                rates = alternate(workers, case, steps=steps, rounds=arguments.rounds)
                _print_row(model, f"{test}, {threads} threads", rates)


def _report_gpu(model: str, arguments: argparse.Namespace) -> None:
    common = {"path": str(model_path(model)), "threads": 2}
    options = {"device": arguments.device, "n_gpu_layers": "all", "cache_ram": 1 << 20}
    options["n_parallel"] = _SEQUENCES
    own = common | {"context": arguments.context, "options": options}
    ours = Worker(sys.executable, "run_on_gpu.py", _SETTLE_SECONDS, **own)

    @contextmanager
    def beside_peers(sequences: int) -> Iterator[dict[str, Worker]]:
        with ExitStack() as stack:
            workers = {"ours": ours}
            for name, chosen in _PEERS.items():
                context = max(_LONG + PROMPT, 256 * sequences)
                settings = common | {"context": context, "sequences": sequences}
                settings["options"] = chosen | {"gpu": True}
                peer = Worker(arguments.peer, "run_llama_cpp.py", _SETTLE_SECONDS, **settings)
                workers[name] = stack.enter_context(closing(peer))
            yield workers

    def row(test: str, workers: dict[str, Worker], steps: int = 0, **sizes: Any) -> None:
        rates = alternate(workers, Case(model, **sizes), steps=steps, rounds=arguments.rounds)
        _print_row(model, test, rates)

    steps = arguments.steps
    with closing(ours):
        with beside_peers(1) as workers:
            row("generation", workers, steps)
            row(f"prompt of {PROMPT}", workers)
        with beside_peers(_SEQUENCES) as workers:
            row(f"{_SEQUENCES} requests", workers, steps, sequences=_SEQUENCES)
        with beside_peers(1) as workers:
            row(f"prompt of {_LONG:,}", workers, prompt=_LONG)
            for length in PROMPT, _SHORT:
                row(f"prompt of a new length near {length}", workers, prompt=length, shrinks=True)
            ours.ask(task="fill")
            row(f"prompt of {PROMPT}, prefix cache full", workers)
            row("generation, prefix cache full", workers, steps)
        share = ours.ask(task="share", steps=steps)
    print(f"| {label(model)} | Python's share of a streamed step | {share:.1%} | | |", flush=True)


if __name__ == "__main__":
    main()
