"""Makes flags from the pydantic models that declare options, and reads the values back."""

import argparse
import os
import re
import typing
import warnings
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..config.adapters import Scaled
from ..config.base import Options
from ..errors import InputError, LlamaloomWarning, UnsupportedError
from ..hub import fetch_model, local_model
from . import prompts

_SWITCH = {"on": True, "1": True, "true": True, "off": False, "0": False, "false": False}


def add_options(
    parser: argparse.ArgumentParser,
    title: str,
    models: Iterable[type[BaseModel]],
    *,
    skip: Container[str] = (),
) -> None:
    group = parser.add_argument_group(title)
    for model in models:
        for name, field in model.model_fields.items():
            if name in skip:
                continue
            extra: Any = field.json_schema_extra
            extra = extra if isinstance(extra, dict) else {}
            flags = list(extra.get("flags", ()))
            if not issubclass(model, Options):  # A plugin's option is a flag under its own name.
                flags.append("--" + name.replace("_", "-"))
            # A flag that is not given stays out of the namespace, so the model's default holds.
            common: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
            group.add_argument(*flags, **common, **_behaviour(field, extra.get("metavar", "")))
            if files := extra.get("file_flags"):
                summary = f"read {flags[-1]} from a file"
                group.add_argument(*files, **common, type=_file_text, metavar="PATH", help=summary)
            if scaled := extra.get("scaled"):
                add_scaled(group, scaled, **common)
            if off := extra.get("off"):
                group.add_argument(*off, **common, action="store_false", help=f"{flags[-1]} off")


def given_options(
    arguments: argparse.Namespace, models: Iterable[type[BaseModel]]
) -> dict[str, Any]:
    """The values of these models' flags, still unchecked."""
    values = vars(arguments)
    return {name: values[name] for model in models for name in model.model_fields if name in values}


def _behaviour(field: FieldInfo, metavar: str) -> dict[str, Any]:
    kind, default = field.annotation, field.default
    summary = (field.description or "").replace("%", "%%")
    if kind is bool:
        state = "on" if default else "off"
        return {"action": argparse.BooleanOptionalAction, "help": f"{summary} (default: {state})"}
    if kind == bool | None:
        choice = {"nargs": "?", "const": True, "type": switch, "metavar": "on|off|auto"}
        return {**choice, "help": f"{summary} (default: auto)"}
    if type(None) in typing.get_args(kind) and len(typing.get_args(kind)) == 2:
        [kind] = set(typing.get_args(kind)) - {type(None)}
    if typing.get_origin(kind) is tuple:
        return {"nargs": len(metavar.split()), "metavar": tuple(metavar.split()), "help": summary}
    if kind == list[Scaled]:
        return {"action": _Files, "metavar": metavar, "help": f"{summary} (may be repeated)"}
    if metavar == "JSON":
        return {"metavar": metavar, "help": summary}
    if typing.get_origin(kind) is list or (metavar and typing.get_origin(kind) is dict):
        repeated = f"{summary} (may be repeated)"
        return {"action": "append", "metavar": metavar or "TEXT", "help": repeated}
    if typing.get_origin(kind) is dict and typing.get_args(kind)[0] is int:
        return {"action": _Bias, "metavar": "TOKEN+N", "help": f"{summary} (may be repeated)"}
    if typing.get_origin(kind) is dict:
        return {"action": Override, "metavar": "KEY=TYPE:VALUE", "help": summary}
    if default is not None:
        summary += f" (default: {default})".replace("%", "%%")
    parts = (kind, *typing.get_args(kind))
    names = [n for p in parts if typing.get_origin(p) is typing.Literal for n in typing.get_args(p)]
    return {
        "metavar": metavar or "|".join(map(str, names)) or ("TEXT" if kind is str else "N"),
        "help": summary,
    }


def _file_text(path: str) -> str:
    try:
        text = prompts.read_text(path)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not text.strip():
        raise argparse.ArgumentTypeError(f"{path} is empty")
    return text


def switch(word: str) -> bool | None:
    if word.lower() not in (*_SWITCH, "auto"):
        raise argparse.ArgumentTypeError(f"{word!r} is not on, off or auto")
    return _SWITCH.get(word.lower())


class Override(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: Any, *_: Any
    ) -> None:
        key, _equals, typed = text.partition("=")
        readers: dict[str, Any] = {
            "int": int,
            "float": float,
            "str": str,
            "bool": _SWITCH.__getitem__,
        }
        try:
            kind, value = typed.split(":", 1)
            earlier = getattr(namespace, self.dest, None) or {}
            setattr(namespace, self.dest, earlier | {key: readers[kind](value)})
        except (KeyError, ValueError):
            example = "tokenizer.ggml.add_bos_token=bool:false"
            raise argparse.ArgumentError(
                self, f"{text!r} is not KEY=TYPE:VALUE with int, float, bool or str, like {example}"
            ) from None


def add_scaled(group: Any, flags: Iterable[str], **more: Any) -> None:
    summary = "the same with a scale; also PATH:SCALE,..."
    group.add_argument(*flags, **more, action=_Files, nargs="+", metavar="PATH SCALE", help=summary)


class _Files(argparse.Action):
    """It collects (path, scale) in order, from both of llama.cpp's forms."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, given: Any, *_: Any
    ) -> None:
        pairs: list[Any]
        if isinstance(given, str):
            paths = [given] if os.path.exists(given) else given.split(",")
            pairs = [(path, None) for path in paths]
        else:
            pairs = [given] if given[1:] else [one.rsplit(":", 1) for one in given[0].split(",")]
            try:
                pairs = [(path, float(scale)) for path, scale in pairs]
            except ValueError:
                said = f"{' '.join(given)!r} is neither PATH SCALE nor PATH:SCALE,..."
                raise argparse.ArgumentError(self, said) from None
        setattr(namespace, self.dest, [*(getattr(namespace, self.dest, None) or ()), *pairs])


class _Bias(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: Any, *_: Any
    ) -> None:
        if not (match := re.fullmatch(r"(\d+)([-+].+)", text)):
            raise argparse.ArgumentError(self, f"{text!r} is not like 15043+1 or 15043-inf")
        vars(namespace).setdefault(self.dest, {})[match[1]] = match[2]


def count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def add_model_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> Any:
    """It returns their group, of which one must be given."""
    source = parser.add_mutually_exclusive_group(required=required)
    source.add_argument("-m", "--model", metavar="PATH", help="a GGUF file or safetensors folder")
    source.add_argument(
        "-hf", "-hfr", "--hf-repo", metavar="REPO[:QUANT]", help="a Hugging Face model"
    )
    return source


def refuse(parser: argparse.ArgumentParser, flags: str) -> None:
    """llama.cpp's flags that we lack. One that ends in = takes a value."""
    _add_hidden(parser, flags, _Refused)


def _add_hidden(
    parser: argparse.ArgumentParser, flags: str, action: type[argparse.Action], const: Any = None
) -> None:
    for flag in flags.split():
        hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        name, values = flag.rstrip("="), None if flag.endswith("=") else 0
        parser.add_argument(name, action=action, nargs=values, const=const, **hidden)


def tolerate(parser: argparse.ArgumentParser, flags: str, reason: str | None = None) -> None:
    """Flags that change no result. With no reason to warn of, they ask for what is always so."""
    _add_hidden(parser, flags, _Idle, reason)


class _Idle(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if self.const:
            warnings.warn(f"{flag} has no effect: {self.const}.", LlamaloomWarning, stacklevel=1)


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise UnsupportedError(f"{flag} is not supported. Leave it out.")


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
    """The keywords of `with_companions`."""
    given = {"token": arguments.hf_token, "offline": arguments.offline, "progress": True}
    return given | {"revision": arguments.revision}


def tolerate_draft_flags(parser: argparse.ArgumentParser) -> None:
    reason = "the length of a draft follows its measured cost and success"
    tolerate(parser, "--draft-min= --draft-n-min= --spec-draft-n-min= --draft-p-min=", reason)
    tolerate(parser, "--spec-draft-p-min=", reason)
    tolerate(parser, "--spec-type=", "-md, --lookup and -lcs choose the drafters")
    tolerate(parser, "-td= --threads-draft=", "a draft model runs on the model's threads")
    refuse(parser, "-lcd= --lookup-cache-dynamic= -mmu= --mmproj-url= --audio=")


def find_model(arguments: argparse.Namespace, *, path: str | None, repo: str | None) -> Path:
    """The GGUF file that -m or -hf means, downloaded and converted if need be."""
    if repo is not None:
        return fetch_model(
            repo,
            filename=arguments.hf_file,
            token=arguments.hf_token,
            revision=arguments.revision,
            offline=arguments.offline,
            progress=True,
        )
    if arguments.hf_file or arguments.revision:
        raise InputError("--hf-file and --revision choose within a repository. Name one with -hf.")
    return local_model(path or "", progress=True)
