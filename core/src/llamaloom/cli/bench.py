"""Measure speed as llama-bench does. The flags from -m to -nkvo take lists: `-p 1,2`."""

import argparse
import contextlib
import csv
import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..config import command_line
from ..config.options import SERVING_OPTIONS, LoadOptions
from ..config.validation import validate
from ..engine.model import LoadedModel
from ..errors import InputError
from ..tools.bench import Test, run_test
from . import flags

Row = dict[str, Any]
_SWEPT = ("n_threads", "n_gpu_layers", "flash_attn", "split_mode", "offload_kqv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(names: str, read: Callable[[str], Any], metavar: str, summary: str) -> None:
        def values(text: str) -> list[Any]:
            return [read(part) for part in text.split(",")]

        parser.add_argument(
            *names.split(), action="extend", type=values, metavar=metavar, help=summary
        )

    add("-m --model", str, "PATH", "a GGUF file or safetensors folder")
    add("-hf --hf-repo", str, "REPO[:QUANT]", "a Hugging Face model")
    add("-p --n-prompt", flags.count, "N", "prompt tokens; 0 skips the test (default: 512)")
    add("-n --n-gen", flags.count, "N", "generated tokens; 0 skips the test (default: 128)")
    add("-d --n-depth", flags.count, "N", "tokens already in the context (default: 0)")
    add("-t --threads", flags.count, "N", "threads (default: one per physical core)")
    add("-ngl --gpu-layers --n-gpu-layers", str, "N|all|auto", "layers on GPUs (default: auto)")
    add("-fa --flash-attn", command_line.switch, "on|off|auto", "fused attention (default: auto)")
    add("-sm --split-mode", str, "none|layer|row|tensor", "for several GPUs (default: layer)")
    add(
        "-nkvo --no-kv-offload",
        command_line.switch,
        "0|1",
        "keep the context on the CPU (default: 0)",
    )
    parser.add_argument(
        "-r",
        "--repetitions",
        type=flags.count,
        default=5,
        metavar="N",
        help="timed runs (default: 5)",
    )
    parser.add_argument(
        "-o", "--output", choices=list(_WRITERS), default="md", help="(default: md)"
    )
    command_line.add_options(
        parser,
        "loading",
        [LoadOptions],
        skip=(*_SWEPT, "n_ctx", *SERVING_OPTIONS),
    )
    flags.add_hub_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    tests = []
    for depth in arguments.n_depth or [0]:
        tests += [Test(n, 0, depth) for n in arguments.n_prompt or [512] if n]
        tests += [Test(0, n, depth) for n in arguments.n_gen or [128] if n]
    if not tests or not arguments.repetitions:
        raise InputError("There is nothing to measure. Give -r, and -p or -n, a number above 0.")
    if not arguments.model and not arguments.hf_repo:
        raise InputError("There is no model to measure. Name one with -m or -hf.")
    _WRITERS[arguments.output](_measure(arguments, tests))
    return 0


def _measure(arguments: argparse.Namespace, tests: list[Test]) -> Iterator[Row]:
    paths = [flags.find_model(arguments, path=path, repo=None) for path in arguments.model or ()]
    paths += [flags.find_model(arguments, path=None, repo=repo) for repo in arguments.hf_repo or ()]
    given = command_line.given_options(arguments, [LoadOptions])
    given["n_ctx"] = max(test.room for test in tests)
    values = (
        arguments.threads or [0],
        arguments.gpu_layers or ["auto"],
        arguments.flash_attn or [None],
        arguments.split_mode or ["layer"],
        [not kept for kept in arguments.no_kv_offload or [False]],
    )
    for path, *swept in itertools.product(paths, *values):
        options = validate(LoadOptions, given | dict(zip(_SWEPT, swept, strict=True)))
        with contextlib.closing(LoadedModel(path, options)) as model:
            for test in tests:
                row = run_test(model, test, repetitions=arguments.repetitions)
                yield row | _placement(options)


def _placement(options: LoadOptions) -> Row:
    return {
        "split_mode": options.split_mode,
        "main_gpu": options.main_gpu,
        "no_kv_offload": not options.offload_kqv,
        "tensor_split": "/".join(map(str, options.tensor_split)),
        "n_cpu_moe": options.n_cpu_moe,
    }


def _backends(row: Row) -> str:
    if not row["gpu_info"]:
        return str(row["backends"])
    notes = [f"ngl {row['n_gpu_layers']}", f"sm {row['split_mode']}"]
    return f"{row['backends']} ({', '.join(notes + ['nkvo'] * row['no_kv_offload'])})"


def _write_markdown(rows: Iterable[Row]) -> None:
    line = "| {:<20} | {:>11} | {:>9} | {:<7} | {:>7} | {:>3} | {:>15} | {:>18} |"
    for index, row in enumerate(rows):
        if index == 0:
            print(line.format("model", "size", "params", "backend", "threads", "fa", "test", "t/s"))
            print(line.replace(":<", ":-<").replace(":>", ":->").format("", *"::", "", *"::::"))
        cells = (
            row["model_type"],
            f"{row['model_size'] / 2**20:.2f} MiB",
            f"{row['model_n_params'] / 1e6:.1f} M",
            _backends(row),
            row["n_threads"],
            int(row["flash_attn"]),
            row["test"],
            f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
        )
        print(line.format(*cells), flush=True)


def _write_json(rows: Iterable[Row]) -> None:
    print(json.dumps(list(rows), indent=2))


def _write_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for index, row in enumerate(rows):
        single = {name: value for name, value in row.items() if not isinstance(value, list)}
        if index == 0:
            writer.writerow(single)
        writer.writerow(single.values())


_WRITERS = {"md": _write_markdown, "json": _write_json, "csv": _write_csv}
