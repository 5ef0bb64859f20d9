"""Describe a model without loading it, or write a copy with other metadata.

The status is 1 if --check-tensors finds damage, or --plan that the model would not fit.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..api.companions import with_companions
from ..config import command_line
from ..config.engine import EngineOptions
from ..config.validation import validate
from ..errors import InputError, ModelFileError
from ..modelfile import ModelFile
from ..runtime.planning.scheduler import check_fit
from ..tools import plan_report
from ..tools.commands.inspect import Description, inspect, measured_plan
from ..tools.commands.split import edit_metadata
from . import flags, reports, tool_flags

_MAX_LETTERS, _MAX_ITEMS = 60, 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = flags.add_model_flags(parser)
    source.add_argument("path", nargs="?", metavar="MODEL", help="the same as -m")
    parser.add_argument("--tensors", action="store_true", help="list the tensors too")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--template", action="store_true", help="print the chat template alone")
    add("--plan", action="store_true", help="show the plugins, the placement and the memory")
    add("--json", action="store_true", help="print everything as JSON")
    add = parser.add_argument_group("editing").add_argument
    add("-o", "--output", metavar="PATH", help="the copy to write")
    add(
        "--set",
        action=command_line.Override,
        metavar="KEY=TYPE:VALUE",
        help="TYPE is int, float, bool or str",
    )
    add("--remove", action="append", default=[], metavar="KEY", help="(may be repeated, as --set)")
    add("--chat-template-file", metavar="PATH", help="set the chat template")
    command_line.add_options(parser, "loading, for the memory and --plan", [EngineOptions])
    flags.add_hub_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    given = command_line.given_options(arguments, [EngineOptions])
    options = validate(EngineOptions, given)
    path = arguments.path or arguments.model
    editing = arguments.output or arguments.set or arguments.remove or arguments.chat_template_file
    if not (editing and path and Path(path).is_dir()):  # Editing refuses a checkpoint.
        path = flags.find_model(arguments, path=path, repo=arguments.hf_repo)
    if editing:
        if given or arguments.tensors or arguments.template or arguments.plan:
            raise InputError("Editing takes no flags for describing or loading. Run it by itself.")
        _edit(path, arguments)
        return 0

    model = inspect(path, progress=True, **given)
    if arguments.json:
        reports.print_json(model)
    elif arguments.template:
        _show_template(model)
    else:
        _show(model, brief=arguments.plan)
        if arguments.tensors:
            reports.print_tensors(model.tensors, title="Tensors")
        if model.damage is not None:
            rows = list(model.damage.items()) or [("Every tensor is sound.", "")]
            reports.print_table(rows, title="Check")
    if arguments.plan:
        source = arguments.hf_repo or arguments.path or arguments.model
        options = with_companions(options, source, **flags.hub_access(arguments))
        with ModelFile(path, overrides=options.kv_overrides, shards=options.shards) as file:
            _show_plan(file, options)
    if model.damage:
        sys.stdout.flush()
        raise ModelFileError(f"{path} is damaged in {len(model.damage)} of its tensors.")
    return 0


def _edit(path: Path, arguments: argparse.Namespace) -> None:
    values = arguments.set or {}
    if arguments.chat_template_file:
        template = tool_flags.read_input(arguments.chat_template_file, output=arguments.output)
        values["tokenizer.chat_template"] = template
    if not (arguments.output and (values or arguments.remove)):
        raise InputError("Editing needs -o, and --set, --remove or --chat-template-file.")
    written = edit_metadata(path, arguments.output, values, remove=arguments.remove, progress=True)
    reports.print_written(written, arguments)


def _show_template(model: Description) -> None:
    if model.chat_template is None:
        raise InputError(f"{model.files[0]} has no chat template.")
    if sys.stdout.isatty():
        print(*map(reports.printable, model.chat_template.expandtabs().split("\n")), sep="\n")
    else:
        sys.stdout.buffer.write(model.chat_template.encode(errors="surrogateescape") + b"\n")


def _show(model: Description, *, brief: bool) -> None:
    summary = (
        f"{model.files[0].name}: {model.architecture or 'no architecture'}, "
        f"{model.parameters / 1e6:,.1f} M parameters, {model.size / 2**20:,.1f} MiB in "
        f"{len(model.tensors)} tensors ({reports.count_types(model.tensors)})"
    )
    print(reports.printable(summary), flush=True)
    if brief:
        return
    if memory := model.memory:
        sizes = memory.total, memory.weights, memory.context, memory.working
        print(
            "Memory: {:,.0f} MiB, of which {:,.0f} for weights, {:,.0f} for a full context, and "
            "{:,.0f} for work. ".format(*(size / 2**20 for size in sizes))
            + f"The context (-c) is {memory.tokens:,} tokens."
        )
    else:
        print(*map(reports.printable, str(model.cannot_run).split("\n")), sep="\n")
    if form := model.chat_format:
        reasoning = " ... ".join(form.reasoning) or "none"
        line = f"Chat format: {form.name}. Tool calls: {form.call} Reasoning: {reasoning}"
        print(reports.printable(" ".join(line.split())))
    rows = [(key, _abridged(value)) for key, value in model.metadata.items()]
    reports.print_table(rows, title="Metadata")


def _abridged(value: Any) -> str:
    if isinstance(value, list):
        more = f", ... {len(value):,} in all" if len(value) > _MAX_ITEMS else ""
        return f"[{', '.join(map(_abridged, value[:_MAX_ITEMS]))}{more}]"
    if isinstance(value, str):
        return repr(value[:_MAX_LETTERS]) + ("..." if len(value) > _MAX_LETTERS else "")
    return f"{value:.7g}" if isinstance(value, float) else str(value).lower()


def _show_plan(file: ModelFile, options: EngineOptions) -> None:
    _, machine, plan = measured_plan(file, options)
    reports.print_table(plan_report.plugin_rows(plan, machine, file, options), title="Plugins")
    reports.print_table(plan_report.placement_rows(plan), title="Placement")
    reports.print_table(plan_report.memory_rows(plan, machine), title="Memory", figures_from=2)
    print("\nWhy", *plan_report.reasons(plan, machine), sep="\n  ", flush=True)
    check_fit(plan, machine)
