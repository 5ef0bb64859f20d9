"""The types for a step's keys that hold Jinja. A record's values are only ever data to them."""

import functools
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import core_schema

from ..errors import InputError, did_you_mean
from .step import Record

__all__ = ["Expression", "Template"]

_WHOLE = "record"
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """What is left of a column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def find_field(name: str, fields: Collection[str]) -> str | None:
    if name in fields:
        return name
    alike = [one for one in fields if plain_name(one) == plain_name(name)]
    if len(alike) > 1:
        raise InputError(f"{name} could be the field {alike[0]!r} or {alike[1]!r}. Rename one.")
    return alike[0] if alike else None


class Rendered(str):
    literal: list[tuple[int, int]]
    """The ranges that are not the template's own text."""


class _Jinja(str):
    """It is its source."""

    names: frozenset[str]
    """The fields that it reads."""
    required: frozenset[str]
    """Without those that it gives a default, or asks about."""

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())

    def _parse(self, source: str) -> None:
        tree = _JINJA.parse(source)
        self._variables = meta.find_undeclared_variables(tree)
        lookups = map(_field_of, tree.find_all((nodes.Getitem, nodes.Getattr)))
        self.names = frozenset(self._variables - {_WHOLE}).union(filter(None, lookups))
        guards = [one for one in tree.find_all(nodes.Filter) if one.name in ("default", "d")]
        tests = [one for one in tree.find_all(nodes.Test) if one.name in ("defined", "undefined")]
        guarded = [one.node for one in guards] + [one.node for one in tests]
        self.required = self.names - {getattr(one, "name", _field_of(one)) for one in guarded}

    def _bound(self, record: Record) -> dict[str, Any]:
        whole = _Whole(record)
        own = {_WHOLE} - record.keys()
        return {name: whole if name in own else whole.field(name) for name in self._variables}


def _field_of(node: nodes.Node | None) -> str | None:
    """The one that `record.name` or `record['name']` reads."""
    match node:
        case nodes.Getattr(node=nodes.Name(name="record"), attr=name) if not hasattr(dict, name):
            return name
        case nodes.Getitem(node=nodes.Name(name="record"), arg=nodes.Const(value=str(name))):
            return name
    return None


class _Whole(dict[str, Any]):
    def field(self, name: str) -> Any:
        if (found := find_field(name, self)) is not None and self[found] is not None:
            return _comparable(self[found])
        fault = "null." if found else "missing." + did_you_mean(name, self)
        return jinja2.StrictUndefined(f"The field {name!r} is {fault}")


class Template(_Jinja):
    """A text with `{{ field }}` in it."""

    def __init__(self, source: str) -> None:
        with _explained("It is no template"):
            self._parse(source)
            self._template = _JINJA.from_string(source)

    def render(self, record: Record) -> Rendered:
        with _explained():
            parts = list(self._template.generate(self._bound(record)))
        text, start = Rendered("".join(parts)), 0
        text.literal = []
        for part in parts:
            if part and (isinstance(part, _Text) or part not in self):
                joined = text.literal and text.literal[-1][1] == start
                text.literal.append((text.literal.pop()[0] if joined else start, start + len(part)))
            start += len(part)
        return text


class Expression(_Jinja):
    """Such as `score > 0.5`, with or without the braces."""

    def __init__(self, source: str) -> None:
        bare = re.sub(r"(?s)^\s*\{\{(.*)\}\}\s*$", r"\1", source)
        with _explained("It is no expression"):
            self._evaluate = _JINJA.compile_expression(bare, undefined_to_none=False)
            self._parse("{{ " + bare + " }}")

    def evaluate(self, record: Record) -> Any:
        with _explained():
            value = self._evaluate(self._bound(record))
            bool(value)  # A missing field raises now.
        return value


@contextmanager
def _explained(what: str = "") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except jinja2.UndefinedError as error:
        raise InputError(str(error).replace("'dict object' has", "A field has")) from None
    except Exception as error:
        raise InputError(f"{what or 'Its Jinja failed'}: {str(error).rstrip('.')}.") from None


def _number(kind: Callable[[Any], Any], value: Any, default: Any = None) -> Any:
    """Without a default, Jinja's own filters would make 0 of what is none."""
    try:
        return kind(value)
    except (TypeError, ValueError):
        if default is None:
            raise InputError(f"{value!r:.40} is not a number like 12 or 1.5.") from None
        return default


def _compared(relation: Callable[[Any, Any], Any]) -> Callable[[str, Any], Any]:
    def compare(text: str, other: Any) -> Any:
        if isinstance(other, bool):
            if (truth := _TRUTHS.get(text.strip().lower())) is None:
                raise InputError(f"{text!r:.40} is neither true nor false.")
            return relation(truth, other)
        if isinstance(other, int | float):
            whole = isinstance(other, int) and text.strip().isdecimal()
            return relation(_number(int if whole else float, text[:]), other)
        if isinstance(other, _Text) and relation not in (operator.eq, operator.ne):
            with suppress(ValueError):
                return relation(float(text), float(other))
        return relation(text[:], other[:] if isinstance(other, str) else other)

    return compare


class _Text(str):
    """A record's text. Beside a number it counts as one, because all cells of a CSV are texts."""

    __eq__, __ne__ = _compared(operator.eq), _compared(operator.ne)
    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)
    __hash__ = str.__hash__

    def __str__(self) -> str:
        return self  # So that `render` can tell it from the template's.


def _comparable(value: Any) -> Any:
    return _Text(value) if isinstance(value, str) else value


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def _spelled(value: Any) -> _Text:
    return _Text(_as_json(value) if isinstance(value, dict | list | bool | None) else value)


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A key comes before a method, since `items` is a likely one."""
        if isinstance(obj, dict) and (attribute in obj or not hasattr(dict, attribute)):
            return self.getitem(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, _Whole) and isinstance(argument, str):
            return obj.field(argument)
        return _comparable(super().getitem(obj, argument))


_JINJA = _Environment(
    undefined=jinja2.StrictUndefined,
    finalize=_spelled,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals.clear()  # A field may be called range.
_JINJA.filters.update({kind.__name__: functools.partial(_number, kind) for kind in (int, float)})
_JINJA.filters["tojson"] = _as_json
del _JINJA.filters["random"]  # No seed would reach it.
