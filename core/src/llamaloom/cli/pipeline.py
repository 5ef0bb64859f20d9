"""Run the steps of a TOML file over records. A rerun computes only what is missing or changed.

A flag overrides its LLAMA_ARG_* variable, and that overrides the file. The exit status is 3 if the
job ended but some records failed.
"""

import argparse
import json
import os
import re
import shlex
import sys
from importlib import resources
from pathlib import Path

from pydantic import BaseModel
from tqdm import tqdm

from ..api.model_spec import sampling_models, with_environment
from ..config import command_line
from ..config.chat import TemplateOptions
from ..config.cluster import ClusterOptions
from ..config.engine import EngineOptions
from ..config.file import read_config
from ..config.records import InputOptions, OutputOptions
from ..config.validation import validate
from ..convert.gguf.output import atomic_outputs
from ..errors import InputError
from ..hub.fetch import model_at_hand
from ..pipeline.checking import check_models
from ..pipeline.definition import SAMPLING_NEEDS, Definition, Pipeline
from ..pipeline.job import PipelineJob
from ..pipeline.records.writing import format_of
from ..pipeline.schema import file_schema
from . import prompts, say

_SOME_FAILED = 3
_LOADING: list[type[BaseModel]] = [EngineOptions, TemplateOptions]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, mode = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("file", nargs="?", metavar="FILE", help="the pipeline")
    mode("--check", action="store_true", help="only check it, and the input if one is named")
    mode("--init", action="store_true", help="write a commented FILE to start from")
    mode("--schema", action="store_true", help="print the JSON Schema of such files")
    mode(
        "--restart", action="store_true", help="compute all anew, and replace what the output holds"
    )
    add("-q", "--quiet", action="store_true", help="show no progress")
    command_line.add_options(parser, "input", [InputOptions], prefix="input_")
    command_line.add_options(parser, "output", [OutputOptions], prefix="output_")
    command_line.add_options(parser, "several machines", [ClusterOptions])
    command_line.add_options(parser, "sampling, for every step", sampling_models())
    command_line.add_options(parser, "loading, for every model", _LOADING, skip=["max_queue"])


def execute(arguments: argparse.Namespace) -> int:
    if arguments.schema:
        print(json.dumps(file_schema(), indent=1))
        return 0
    if arguments.init:
        return _write_start(Path(arguments.file or "pipeline.toml"))
    if arguments.file is None:
        raise InputError("Name the pipeline's file. `llamaloom pipeline --init` writes one.")
    file = read_config(arguments.file)
    options = command_line.given_options(arguments, _LOADING)
    sampling = command_line.given_options(arguments, sampling_models())
    pipeline = Pipeline(Definition(file, *with_environment(options, sampling)))
    if options and not pipeline.specs:
        say(f"warning: {', '.join(options)}: no effect, because no step has a model.")
    if sampling and not any(stage.step.needs in SAMPLING_NEEDS for stage in pipeline.stages):
        say(f"warning: {', '.join(sampling)}: no effect, because no step samples.")
    named = file.input | command_line.given_options(arguments, [InputOptions], prefix="input_")
    source = validate(InputOptions, named, prefix="input.")
    wanted = command_line.given_options(arguments, [OutputOptions], prefix="output_")
    output = validate(OutputOptions, file.output | wanted, prefix="output.")
    cluster = validate(ClusterOptions, command_line.given_options(arguments, [ClusterOptions]))
    # A bar would run through records that go to the same terminal.
    crowded = output.path == "-" and sys.stdout.isatty()
    job = PipelineJob(
        pipeline,
        source,
        output,
        tell=_tell,
        report=lambda message: _tell(f"failed: {message}"),
        restart=arguments.restart,
        progress=not (arguments.quiet or crowded),
        cluster=cluster if cluster.ray else None,
    )
    if arguments.check:
        job.check_output()
        return _check(job, has_input="path" in named)
    if "path" not in named and prompts.at_terminal():
        raise InputError("There is no input. Name a file with --input, or pipe records in.")
    if crowded and format_of(output) in ("parquet", "xlsx"):
        raise InputError("That format is not for a terminal. Name a file with --output.")
    counts = job.run()
    summary = f"{_records(counts.written)} written"
    if counts.left_out:
        summary += f", {counts.left_out:,} filtered out"
    if counts.failed:
        summary += f", {counts.failed:,} failed"
        summary += f" (see {counts.failures})" if counts.failures else ""
    if counts.reused:
        summary += f", {counts.reused:,} answer{'s' if counts.reused > 1 else ''} reused"
    if counts.cut:
        summary += f", {counts.cut:,} answer{'s' if counts.cut > 1 else ''} cut off by max_tokens"
    say(summary)
    return _SOME_FAILED if counts.failed else 0


def _tell(message: str) -> None:
    """Print a message with its control characters escaped, because it may quote a record."""
    plain = re.sub(r"[\0-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], message)
    with tqdm.external_write_mode(sys.stderr):
        say(plain)


def _records(count: int) -> str:
    return f"{count:,} record{'' if count == 1 else 's'}"


def _check(job: PipelineJob, *, has_input: bool) -> int:
    pipeline, specs = job.pipeline, job.pipeline.specs
    paths = {name: model_at_hand(spec.source, spec.load.plugins) for name, spec in specs.items()}
    check_models(pipeline, paths)
    for name in (name for name, path in paths.items() if path is None):
        say(f"models.{name} has yet to be downloaded or converted, so it was not looked at")
    faults = 0
    if has_input:
        with job.open_input(whole=True) as source:
            for row in (row for row in source.rows() if row.fault):
                _tell(f"{row.place}: {row.fault}")
                faults += 1
            for part in source.parts:
                _tell(f"{part.name} has {_records(part.count or 0)}")
    print(f"{pipeline.file.name} is valid.")
    return _SOME_FAILED if faults else 0


def _write_start(path: Path) -> int:
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is not written over. Name another file.")
    text = resources.files("llamaloom.pipeline").joinpath("start.toml").read_text()
    with atomic_outputs([path], size=0) as [file]:
        file.write(text.replace("NAME", shlex.quote(repr(path.name)[1:-1])).encode())
    say(f"wrote {path}")
    return 0
