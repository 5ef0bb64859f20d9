"""Runs the conformance suite on a GPU, and then times it beside llama.cpp. It needs no network."""

import argparse
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

from llamaloom.config.options import DeviceOptions
from llamaloom.errors import LlamaloomError
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.machine import open_machine

from .models import RANDOM, label, model_path
from .speed import PEERS, PROMPT, Case, alternate, compared
from .workers import Worker

_STEPS, _CONTEXT = 128, 16384
_GOAL, _PYTHON_GOAL = 0.95, 0.03


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--peer", required=True, help="a Python with llama-cpp-python, built for the same GPU")
    add("--device", default="CUDA0")
    add("-m", "--model", default=RANDOM, help="default: random weights in the shape of Llama 3 8B")
    add("-c", "--context", type=int, default=_CONTEXT, help="tokens that the prefix cache fills")
    add("-r", "--rounds", type=int, default=7)
    add("--no-suite", action="store_true")
    arguments = parser.parse_args()
    try:
        gpus = open_machine(installed_plugins(), DeviceOptions(device=[arguments.device])).gpus
    except LlamaloomError as error:
        raise SystemExit(str(error)) from None
    suite = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "tests/conformance",
        "--device",
        arguments.device,
    ]
    failed = not arguments.no_suite and subprocess.call(suite, cwd=Path(__file__).parent.parent)
    print(f"\n{', '.join(gpu.description for gpu in gpus)}, {label(arguments.model)}")
    _report(arguments)
    if failed:
        raise SystemExit("The conformance suite failed; see above.")


def _report(arguments: argparse.Namespace) -> None:
    case = Case(arguments.model)
    common = {"path": str(model_path(case.model)), "threads": 2, "sequences": 1}
    own = {"device": arguments.device, "n_gpu_layers": "all", "cache_ram": 1 << 20}
    with ExitStack() as stack:
        ours = Worker(
            sys.executable, "run_on_gpu.py", context=arguments.context, options=own, **common
        )
        workers = {"ours": stack.enter_context(closing(ours))}
        for flash in PEERS:
            options = {"flash_attn": flash == "on", "gpu": True}
            peer = Worker(
                arguments.peer, "run_llama_cpp.py", context=1024, options=options, **common
            )
            workers[flash] = stack.enter_context(closing(peer))
        print(f"| Test | llamaloom | llama.cpp | Ratio (lowest to highest), goal {_GOAL} |")
        print("|---|---|---|---|")
        for note in "", ", prefix cache full":
            if note:
                ours.ask(task="fill")
            for steps in 0, _STEPS:
                rates = alternate(workers, case, steps=steps, rounds=arguments.rounds)
                test = f"generate {steps}" if steps else f"prompt {PROMPT}"
                row = f"{test}{note} | {median(rates['ours']):.1f} | {compared(rates, 'ours')}"
                print(f"| {row} |", flush=True)
        share = ours.ask(task="share", steps=_STEPS)
    print(f"\nPython's share of a streamed step: {share:.1%} (goal {_PYTHON_GOAL:.0%})")


if __name__ == "__main__":
    main()
