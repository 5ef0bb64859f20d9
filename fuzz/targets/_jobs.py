"""Runs a pipeline that needs no model."""

import functools
from pathlib import Path

from llamaloom.config.file import read_config
from llamaloom.config.records import InputOptions, OutputOptions
from llamaloom.pipeline.definition import Definition, Pipeline
from llamaloom.pipeline.job import PipelineJob

OUTPUTS = ["jsonl", "csv", "parquet", "json", "xlsx"]


@functools.cache
def _pipeline(folder: Path) -> Pipeline:
    (path := folder / "job.toml").write_text(
        "[[steps]]\nuses = 'filter'\nwhere = \"text | default('') != 'out'\""
    )
    return Pipeline(Definition(read_config(path), {}, {}))


def run_job(source: Path, output: str, *, restart: bool) -> None:
    paths = InputOptions(path=str(source)), OutputOptions(path=str(source.with_name(output)))
    PipelineJob(
        _pipeline(source.parent), *paths, lambda _: None, lambda _: None, restart=restart
    ).run()
