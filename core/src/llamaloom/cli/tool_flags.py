"""Flags that several tools share. A flag's destination is the tool's argument of the same name."""

import argparse
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..config import command_line
from ..config.options import SERVING_OPTIONS, LoadOptions
from ..convert.gguf.output import refuse_input
from ..system.text import read_text
from . import flags, llama_flags


def keywords(arguments: argparse.Namespace, tool: Callable[..., Any]) -> dict[str, Any]:
    """The tool's arguments that were given, with the options for loading."""
    names = inspect.signature(tool).parameters
    given = {k: value for k, value in vars(arguments).items() if k in names and value is not None}
    if "options" in names:
        given |= command_line.given_options(arguments, [LoadOptions])
    return given | {"progress": True}


def read_input(path: str, *, output: str | None) -> str:
    """A text that the tool never learns the name of, and so cannot keep from being written over."""
    if output:
        refuse_input(Path(output), [Path(path)])
    return read_text(path)


def add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    others = LoadOptions.model_fields.keys() - {"plugins"}
    command_line.add_options(parser, "plugins", [LoadOptions], skip=others)


def add_shard_flags(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument_group("shards").add_argument
    add("--split-max-tensors", type=flags.count, metavar="N", help=f"in each (default: {default})")
    add("--split-max-size", metavar="SIZE", help="of each one's tensors, like 500M or 4G")
    add("--no-tensor-first-split", action="store_true", help="the first holds only metadata")


def add_text_flags(parser: argparse.ArgumentParser, *, chunks: str, file: str = "") -> None:
    add = parser.add_argument
    add("-f", "--file", *file.split(), metavar="PATH", help="the text")
    add("-p", "--prompt", dest="text", help="the text itself")
    add(
        "-c",
        "--ctx-size",
        dest="n_ctx",
        type=flags.count,
        default=argparse.SUPPRESS,
        metavar="N",
        help="tokens in a chunk (default: 512)",
    )
    add("--chunks", type=int, metavar="N", help=f"most chunks; -1 is all (default: {chunks})")
    llama_flags.tolerate(parser, "-s= --seed=", "nothing here is random")
    command_line.add_options(parser, "loading", [LoadOptions], skip=("n_ctx", *SERVING_OPTIONS))
