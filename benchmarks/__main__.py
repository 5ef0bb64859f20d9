"""Runs llamaloom and llama.cpp in turn on the same files, and prints ratios with their spread."""

import argparse
from pathlib import Path

from llamaloom.ggml.library import VERSION
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.backends import find_cpu

from . import footprint, speed
from .workers import PEER, peer_python


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="speed|footprint", help="default: both")
    add("-m", "--model", action="append", help="a GGUF file or REPO:QUANT, in place of the usual")
    add("-d", "--depth", type=int, default=0, help="with -m: tokens already in the context")
    add("-t", "--threads", type=int, default=2)
    add("-r", "--rounds", type=int, default=5)
    add("--attention", action="store_true", help="also time us with flash attention on and off")
    add("--peer-python", type=Path, help=f"a Python that has {PEER}; default: install one")
    arguments = parser.parse_args()
    parts = arguments.parts or ["speed", "footprint"]
    if unknown := set(parts) - {"speed", "footprint"}:
        parser.error(f"there is no part named {', '.join(unknown)}")

    device = find_cpu(installed_plugins())[2]
    print(f"{device.description} ({device.library}), {arguments.threads} threads, ggml {VERSION}")
    cases = [speed.Case(model, arguments.depth) for model in arguments.model or ()] or speed.CASES
    if "speed" in parts:
        speed.report(
            cases,
            peer=arguments.peer_python or peer_python(),
            threads=arguments.threads,
            rounds=arguments.rounds,
            attention=arguments.attention,
        )
    if "footprint" in parts:
        models = list(dict.fromkeys(case.model for case in cases))
        footprint.report(models, threads=arguments.threads, rounds=arguments.rounds)


main()
