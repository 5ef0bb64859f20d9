"""Measure requests that run together, like llama-batched-bench. -npp, -ntg and -npl take lists."""

import argparse
import itertools
import json

from ..api import Engine
from ..config import command_line
from ..config.options import LoadOptions
from ..errors import InputError
from ..tools.commands.batched_bench import BatchedBenchCase, run_test
from . import flags, llama_flags

_COLUMNS = {
    "PP": "pp",
    "TG": "tg",
    "B": "pl",
    "N_KV": "n_kv",
    "T_PP s": "t_pp",
    "S_PP t/s": "speed_pp",
    "T_TG s": "t_tg",
    "S_TG t/s": "speed_tg",
    "T s": "t",
    "S t/s": "speed",
    "T_HIT s": "t_hit",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def counts(text: str) -> list[int]:
        return [flags.count(part) for part in text.split(",")]

    flags.add_model_flags(parser)
    add = parser.add_argument
    add("-npp", type=counts, default=[128], metavar="N", help="prompt tokens (default: 128)")
    add("-ntg", type=counts, default=[64], metavar="N", help="generated tokens (default: 64)")
    add("-npl", type=counts, default=[1, 8], metavar="N", help="requests (default: 1,8)")
    add("-pps", action="store_true", help="all requests share one prompt")
    add("--output-format", choices=["md", "jsonl"], default="md", help="(default: md)")
    command_line.add_options(parser, "loading", [LoadOptions], skip=("n_parallel", "max_queue"))
    flags.add_hub_flags(parser)
    llama_flags.refuse(parser, {"Requests always generate together. Use -npl 1": "-tgs"})
    llama_flags.add_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    sizes = arguments.npp, arguments.ntg, arguments.npl
    if not all(map(all, sizes)):
        raise InputError("-npp, -ntg and -npl take numbers above 0.")
    tests = [
        BatchedBenchCase(*numbers, shared=arguments.pps) for numbers in itertools.product(*sizes)
    ]
    options = command_line.given_options(arguments, [LoadOptions])
    room = max(test.room for test in tests)
    if options.get("n_ctx", "0") == "0":
        options["n_ctx"] = room
    path = flags.find_model(arguments, path=arguments.model, repo=arguments.hf_repo)
    with Engine(path, n_parallel=max(arguments.npl), lookup=False, mtp=False, **options) as engine:
        if engine.context < room:
            raise InputError(
                f"These sizes need a context of {room}, not {engine.context} (see -c)."
            )
        if arguments.output_format == "md":
            print("|" + "".join(f" {title:>8} |" for title in _COLUMNS))
            print("|" + "---------:|" * len(_COLUMNS))
        for test in tests:
            row = run_test(engine, test)
            if arguments.output_format == "jsonl":
                print(json.dumps(row), flush=True)
            else:
                cells = (row[key] for key in _COLUMNS.values())
                shown = (f"{c:8.3f}" if isinstance(c, float) else f"{c:8}" for c in cells)
                print("| " + " | ".join(shown) + " |", flush=True)
    return 0
