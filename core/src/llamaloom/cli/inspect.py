"""Describe a model without loading it. With --plan, the status is 1 if it would not fit."""

import argparse
import contextlib
import dataclasses
import math
from collections import Counter

from ..config.options import LoadOptions
from ..config.validation import validate
from ..errors import InputError
from ..modelfile import ModelFile
from ..plugins import installed_plugins
from ..runtime.binding import architecture_name
from ..runtime.measuring import measure
from ..runtime.scheduler import check_fit, make_plan
from ..tools import plan_report
from . import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = flags.add_model_flags(parser)
    source.add_argument("path", nargs="?", metavar="MODEL", help="the same as -m")
    parser.add_argument(
        "--plan", action="store_true", help="show the plugins, the placement and the memory"
    )
    flags.add_options(parser, "loading, for --plan", [LoadOptions])
    flags.add_hub_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    given = flags.given_options(arguments, [LoadOptions])
    options = validate(LoadOptions, given)
    if not arguments.plan and given.keys() - {"kv_overrides"}:
        raise InputError("The options for loading have no effect without --plan. Add it.")
    path = arguments.path or arguments.model
    path = flags.find_model(arguments, path=path, repo=arguments.hf_repo)
    with ModelFile(path, overrides=options.kv_overrides) as file:
        print(_summary(file), flush=True)
        if arguments.plan:
            _show_plan(file, options)
    return 0


def _summary(file: ModelFile) -> str:
    tensors = file.tensors.values()
    types = Counter(tensor.type.name for tensor in tensors).most_common()
    name = architecture_name(file)
    return (
        f"{file.path.name}: {name if name.isprintable() else repr(name)}, "
        f"{sum(math.prod(tensor.shape) for tensor in tensors) / 1e6:,.1f} M parameters, "
        f"{sum(tensor.nbytes for tensor in tensors) / 2**20:,.1f} MiB in {len(tensors)} tensors "
        f"({', '.join(f'{count} {kind}' for kind, count in types) or 'a vocabulary alone'})"
    )


def _show_plan(file: ModelFile, options: LoadOptions) -> None:
    plugins = installed_plugins()
    plan = make_plan(file, plugins, options, must_fit=False)
    with contextlib.closing(plan.machine):
        if not plan.working:
            plan = dataclasses.replace(plan, working=measure(plan).working)
    _print_table("Plugins", plan_report.plugin_rows(plan, file, plugins))
    _print_table("Placement", plan_report.placement_rows(plan))
    _print_table("Memory", plan_report.memory_rows(plan), figures_from=2)
    print("\nWhy", *plan_report.reasons(plan), sep="\n  ", flush=True)
    check_fit(plan)


def _print_table(title: str, rows: plan_report.Table, *, figures_from: int = 99) -> None:
    print(f"\n{title}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if number >= figures_from else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        print("  " + "  ".join(cells).rstrip())
