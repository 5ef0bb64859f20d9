"""Lists what llamaloom offers, to compare with the promises in `recorded.txt`.

An entry is an owner, such as a class or a command, and one word of it. In a signature, `2` means
that it takes a third positional argument, and `name=` a keyword. A flag's `=N` counts values.
"""

import argparse
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pydantic

import llamaloom.llama_cpp
from llamaloom import cli, hookspecs
from llamaloom.api.model_spec import sampling_models
from llamaloom.config.chat import ChatOptions
from llamaloom.config.engine import EngineOptions
from llamaloom.config.options import RequestOptions
from llamaloom.config.server import ServerOptions
from llamaloom.pipeline.schema import file_schema
from llamaloom.plugins import installed_plugins
from llamaloom.server import app
from llamaloom.server.registry import ModelRegistry

RECORD = Path(__file__).with_name("recorded.txt")
_MODULES = "errors llama_cpp nn testing tools"
_MODULES += " hookspecs hookspecs.kernels hookspecs.schemas hookspecs.templates"
_SPECIAL = [
    "__init__",
    "__call__",
    "__enter__",
    "__aenter__",
    "__iter__",
    "__aiter__",
    "__getitem__",
]
_BUILT_IN = ValueError, RuntimeError, NotImplementedError, OSError, UserWarning, list, dict


def current():
    return {*_python(), *_options(), *_commands(), *_routes(), *_toml(), *_plugins()}


def recorded():
    sections = re.findall(r"(?m)^(\S.*)\n((?: .*\n)+)", RECORD.read_text())
    return {(owner, word) for owner, words in sections for word in words.split()}


def as_text(entries):
    owners = {}
    for owner, word in sorted(entries):
        owners.setdefault(owner, []).append(word)
    indent = dict.fromkeys(("initial_indent", "subsequent_indent"), "    ")
    wrap = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False, **indent).fill
    return "".join(f"{o}\n{wrap(' '.join(words))}\n" for o, words in owners.items())


def command_parser(name):
    parser = argparse.ArgumentParser(name, allow_abbrev=False)
    importlib.import_module(f"llamaloom.cli.{name.replace('-', '_')}").add_arguments(parser)
    return parser


def _is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "llamaloom"


def _python():
    drop_in = (one.name for one in pkgutil.iter_modules(llamaloom.llama_cpp.__path__))
    names = [*_MODULES.split(), *(f"llama_cpp.{name}" for name in drop_in if name[0] != "_")]
    public = {}
    for path in "llamaloom", *(f"llamaloom.{name}" for name in names):
        module = importlib.import_module(path)
        for name in getattr(module, "__all__", None) or _defined(module):
            yield path, name
            if callable(value := getattr(module, name)) and _is_ours(value):
                public.setdefault(value, f"{path}.{value.__name__}")
    for value, owner in public.items():
        if inspect.isclass(value):
            yield from _members(owner, value, public)
        else:
            yield from _signature(owner, value)


def _defined(module):
    """Its constants, and what it or its package defines, but not what it only imports."""
    home = ".".join(module.__name__.split(".")[:2])
    for name, value in vars(module).items():
        if name[0] != "_" and (name.isupper() or getattr(value, "__module__", "").startswith(home)):
            yield name


def _members(owner, kind, public):
    if issubclass(kind, enum.Enum):
        yield from ((owner, f"{one.name}={one.value}") for one in kind)
        return
    parents = [base for base in kind.__mro__[1:] if base in public or base in _BUILT_IN]
    yield from ((owner, f"({base.__name__})") for base in parents)
    inherited = {base for parent in parents for base in parent.__mro__}
    for base in filter(_is_ours, set(kind.__mro__) - inherited):
        for name in {*vars(base), *inspect.get_annotations(base)}:
            if name in _SPECIAL or not (name[0] == "_" or hasattr(pydantic.BaseModel, name)):
                value = getattr(kind, name, None)
                if inspect.isroutine(value) and callable(value):
                    if not _is_ours(value):
                        continue
                    yield from _signature(f"{owner}.{name}", value)
                yield owner, name


def _signature(owner, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, one in enumerate(parameters):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield owner, "*" if one.kind == one.VAR_POSITIONAL else "**"
            continue
        if one.kind != one.KEYWORD_ONLY:
            yield owner, str(place)
        if one.kind != one.POSITIONAL_ONLY:
            yield owner, f"{one.name}="


def _options():
    """What the keywords behind `**` are."""
    groups = {"Engine": [EngineOptions], "a chat": [ChatOptions]}
    groups["a request"] = [RequestOptions, *sampling_models()]
    for owner, models in groups.items():
        yield from ((f"options of {owner}", name) for one in models for name in one.model_fields)


def _commands():
    for name in cli.COMMANDS:
        for action in command_parser(name)._actions:
            count = "" if action.nargs == 0 else f"={action.nargs or 1}"
            for flag in action.option_strings or [action.dest.upper()]:
                yield f"command {name}", flag + count


def _routes():
    for router in app.ROUTERS:  # With the second names, which the document leaves out.
        for route in router.routes:
            yield from ((f"route {route.path}", method) for method in route.methods)
    document = app.Server(ServerOptions(), ModelRegistry([], budget=None)).app.openapi()
    for path, methods in document["paths"].items():
        for operation in methods.values():
            yield from ((f"route {path}", f"?{p['name']}") for p in operation.get("parameters", ()))
            for body in re.findall(r"schemas/([\w-]+)", str(operation.get("requestBody"))):
                fields = document["components"]["schemas"][body].get("properties", ())
                yield from ((f"route {path}", field) for field in fields)


def _toml():
    schema = file_schema()

    def keys(table, part):
        for name, inner in part.get("properties", {}).items():
            yield f"TOML {table or 'file'}", name
            yield from keys(f"{table}.{name}".lstrip("."), inner)
        for inner in part.get("additionalProperties"), part.get("items"), *part.get("anyOf", ()):
            yield from keys(table, inner) if isinstance(inner, dict) else ()
        for case in part.get("allOf", ()):
            yield from keys(f"{table}, {case['if']['properties']['uses']['const']}", case["then"])

    yield from keys("", schema)
    yield from keys("sampling", schema["$defs"]["sampling"])


def _plugins():
    for name, hook in vars(hookspecs).items():
        if hasattr(hook, "llamaloom_spec"):
            yield "hooks", name
            yield from _signature(f"hook {name}", hook)
    for kind in "architectures", "tokenizers", "samplers", "chat_formats", "steps":
        yield from ((kind, name) for name in getattr(installed_plugins(), kind).names)
