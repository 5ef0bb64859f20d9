"""The flags that several commands share, for naming a model and downloading it."""

import argparse
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..hub import fetch_model, local_model

if TYPE_CHECKING:
    from ..api.model_spec import ModelSpec

_HUB_FLAGS = ("hf_file", "hf_token", "revision", "offline")


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> Any:
    """Add the flags that name a model, and return their mutually exclusive group."""
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("-m", "--model", metavar="PATH", help="a GGUF file or safetensors folder")
    source.add_argument(
        "-hf", "-hfr", "--hf-repo", metavar="REPO[:QUANT]", help="a Hugging Face model"
    )
    return source


def add_hub_flags(parser: argparse.ArgumentParser, *, files: bool = True) -> None:
    group = parser.add_argument_group("downloading")
    if files:
        group.add_argument("-hff", "--hf-file", metavar="FILE", help="the repository's file to use")
    group.add_argument("-hft", "--hf-token", metavar="TOKEN", help="access token; also HF_TOKEN")
    group.add_argument(
        "--revision",
        metavar="REV",
        help="branch, tag or commit; `main` also updates a cached model",
    )
    group.add_argument("--offline", action="store_true", help="use the cache and no network")


def hub_access(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for downloading, from their flags."""
    given = {"token": arguments.hf_token, "offline": arguments.offline, "progress": True}
    return given | {"revision": arguments.revision}


def find_model(
    arguments: argparse.Namespace,
    *,
    path: str | None,
    repo: str | None,
    plugins: Sequence[str] = (),
) -> Path:
    """The GGUF file that -m or -hf means, downloaded and converted if need be."""
    plugins = plugins or getattr(arguments, "plugins", None) or ()
    if repo is not None:
        access = hub_access(arguments)
        return fetch_model(repo, filename=arguments.hf_file, plugins=plugins, **access)
    if arguments.hf_file or arguments.revision:
        raise InputError("--hf-file and --revision choose within a repository. Name one with -hf.")
    return local_model(path or "", plugins=plugins, progress=True)


def lone_model_spec(
    arguments: argparse.Namespace, options: Mapping[str, Any], sampling: Mapping[str, Any]
) -> "ModelSpec":
    """The model of -m or -hf."""
    from ..api.model_spec import make_model_spec

    if not (source := arguments.model or arguments.hf_repo):
        raise InputError("There is no model. Name one with -m or -hf, or some with --config.")
    # Without its parser, the spec can be sent to another process.
    hub = argparse.Namespace(**{name: getattr(arguments, name) for name in _HUB_FLAGS})
    find = functools.partial(find_model, hub, path=arguments.model, repo=arguments.hf_repo)
    names = [] if options.get("alias") else [arguments.hf_repo or Path(source).name]
    spec = make_model_spec(names, source, find, options, sampling)
    return dataclasses.replace(spec, access=hub_access(arguments))


def refuse_hub_flags(arguments: argparse.Namespace) -> None:
    if any(getattr(arguments, name) for name in _HUB_FLAGS):
        raise InputError(
            "The flags for downloading go with -hf. With --config, set the HF_* variables."
        )
