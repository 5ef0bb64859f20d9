"""List the models in the cache, by the names that `run`, `serve` and `rm` take."""

import argparse
import time
from typing import Any

from ..hub.catalog import CachedModel, cached_models
from . import reports, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    reports.add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    models = cached_models()
    if arguments.json:
        reports.print_json([_described(model) for model in models])
        return 0
    reports.print_table([("NAME", "SIZE", "MODIFIED"), *map(_row, models)])
    if not models:
        say("the cache has no model. Get one with `llamaloom pull owner/name`.")
    return 0


def _row(model: CachedModel) -> tuple[str, ...]:
    pins = f" (--plugin {' '.join(model.pins)})" if model.pins else ""
    modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(model.modified))
    return model.name + pins, reports.megabytes(model.size), modified


def _described(model: CachedModel) -> dict[str, Any]:
    return {
        "name": model.name,
        "aliases": [str(name) for name in model.names[1:]],
        "path": model.path,
        "mmproj": model.projector,
        "plugins": model.pins,
        "size": model.size,
        "modified": model.modified,
    }
