"""The flags that several commands share, for naming a model and downloading it."""

import argparse
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..hub import fetch_model, local_model
from ..hub.catalog import resolve_name
from . import unwinding_signals

if TYPE_CHECKING:
    from ..api.model_spec import ModelSpec

MODEL_HELP = "a path, owner/name[:QUANT], a hub URL, or a short name of a model in the cache"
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


def take_model_name(arguments: argparse.Namespace, text: str) -> None:
    """Set the flags that a MODEL argument stands for."""
    if isinstance(name := resolve_name(text), str):
        arguments.model = name
    elif name.local:
        arguments.model = str(name)
    else:
        arguments.hf_repo = f"{name.source}:{name.quant}" if name.quant else name.source
        for flag, value in ("hf_file", name.filename), ("revision", name.revision):
            if value and getattr(arguments, flag) not in (None, value):
                raise InputError(f"{name} and --{flag.replace('_', '-')} disagree. Give one.")
            setattr(arguments, flag, value or getattr(arguments, flag))


def take_model_and_prompt(arguments: argparse.Namespace) -> None:
    """Read `[MODEL] [PROMPT...]`. If a flag names the model, all the words are the prompt."""
    words = list(arguments.words)
    if words and not (arguments.model or arguments.hf_repo):
        if arguments.config is None:
            take_model_name(arguments, words.pop(0))
        else:
            arguments.model = words.pop(0)
    if words and arguments.prompt is not None:
        raise InputError(f"-p and {words[0]!r:.60} both give a prompt. Put all of it in quotes.")
    if words:
        arguments.prompt = " ".join(words)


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
    if repo is None and (arguments.hf_file or arguments.revision):
        raise InputError("--hf-file and --revision choose within a repository. Name one with -hf.")
    with unwinding_signals():
        if repo is None:
            return local_model(path or "", plugins=plugins, progress=True)
        access = hub_access(arguments)
        return fetch_model(repo, filename=arguments.hf_file, plugins=plugins, **access)


def lone_model_spec(
    arguments: argparse.Namespace, options: Mapping[str, Any], sampling: Mapping[str, Any]
) -> "ModelSpec":
    """The model of -m or -hf, or of a MODEL argument that `take_model_name` has read."""
    from ..api.model_spec import make_model_spec

    if not (source := arguments.model or arguments.hf_repo):
        raise InputError(
            "There is no model. Name one, as in `llamaloom run owner/name`, or give -m, -hf or "
            "--config. `llamaloom list` shows those in the cache."
        )
    # Without its parser, the spec can be sent to another process.
    hub = argparse.Namespace(**{name: getattr(arguments, name) for name in _HUB_FLAGS})
    find = functools.partial(find_model, hub, path=arguments.model, repo=arguments.hf_repo)
    names = [] if options.get("alias") else [arguments.hf_repo or Path(source).name]
    spec = make_model_spec(names, source, find, options, sampling)
    return dataclasses.replace(spec, access=hub_access(arguments))


def refuse_hub_flags(arguments: argparse.Namespace) -> None:
    if any(getattr(arguments, name) for name in _HUB_FLAGS):
        raise InputError(
            "The flags for downloading go with one model. For several, set the HF_* variables."
        )
