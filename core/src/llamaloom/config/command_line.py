"""Makes flags from the pydantic models that declare options, and reads the values back."""

import argparse
import os
import re
import typing
from collections.abc import Container, Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..errors import InputError
from ..system.text import read_text_or_pipe
from .adapters import Scaled
from .base import Options

_SWITCH = {"on": True, "1": True, "true": True, "off": False, "0": False, "false": False}


def add_options(
    parser: argparse.ArgumentParser,
    title: str,
    models: Iterable[type[BaseModel]],
    *,
    skip: Container[str] = (),
    prefix: str = "",
) -> None:
    """A `prefix` keeps their values apart from others of the same names."""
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
            common: dict[str, Any] = {"dest": prefix + name, "default": argparse.SUPPRESS}
            group.add_argument(*flags, **common, **_behaviour(field, extra.get("metavar", "")))
            if files := extra.get("file_flags"):
                summary = f"read {flags[-1]} from a file"
                group.add_argument(*files, **common, type=_file_text, metavar="PATH", help=summary)
            if scaled := extra.get("scaled"):
                add_scaled(group, scaled, **common)
            if off := extra.get("off"):
                group.add_argument(*off, **common, action="store_false", help=f"{flags[-1]} off")


def given_options(
    arguments: argparse.Namespace, models: Iterable[type[BaseModel]], *, prefix: str = ""
) -> dict[str, Any]:
    """The values of these models' flags, still unchecked."""
    values, names = vars(arguments), (name for model in models for name in model.model_fields)
    return {name: values[prefix + name] for name in names if prefix + name in values}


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
        text = read_text_or_pipe(path)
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
    """An argparse action that collects KEY=TYPE:VALUE metadata overrides."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, text: Any, *_: Any
    ) -> None:
        earlier = getattr(namespace, self.dest, None) or {}
        try:
            setattr(namespace, self.dest, earlier | read_override(text))
        except InputError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def read_override(text: str) -> dict[str, Any]:
    """The key and the value of KEY=TYPE:VALUE."""
    key, _equals, typed = text.partition("=")
    readers: dict[str, Any] = {
        "int": int,
        "float": float,
        "str": str,
        "bool": lambda word: _SWITCH[word.lower()],
    }
    try:
        kind, value = typed.split(":", 1)
        return {key: readers[kind](value)}
    except (KeyError, ValueError):
        example = "tokenizer.ggml.add_bos_token=bool:false"
        raise InputError(
            f"{text!r} is not KEY=TYPE:VALUE with int, float, bool or str, like {example}"
        ) from None


def add_scaled(group: Any, flags: Iterable[str], **more: Any) -> None:
    summary = "the same with a scale; also PATH:SCALE,..."
    group.add_argument(*flags, **more, action=_Files, nargs="+", metavar="PATH SCALE", help=summary)


class _Files(argparse.Action):
    """An argparse action that collects (path, scale) in order, from both of llama.cpp's forms."""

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
