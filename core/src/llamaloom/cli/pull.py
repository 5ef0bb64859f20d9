"""Download a model, and convert it if it is a checkpoint. One that is in the cache is updated."""

import argparse

from ..hub.pull import pull_model
from . import flags, reports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = "owner/name[:QUANT], a hub URL, or a short name of a model in the cache"
    parser.add_argument("names", nargs="+", metavar="MODEL", help=summary)
    flags.add_hub_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    for name in arguments.names:
        model = pull_model(name, filename=arguments.hf_file, **flags.hub_access(arguments))
        print(f"{reports.printable(model.name)} is ready, {reports.megabytes(model.size)}.")
    return 0
