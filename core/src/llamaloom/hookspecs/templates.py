"""The types for a step's keys that hold Jinja. A record's values are only ever data to them."""

import functools
import json
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import core_schema

from ..errors import InputError, did_you_mean
from .step import Record

__all__ = ["Expression", "Template"]

_WHOLE = "record"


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
        self.names = frozenset(meta.find_undeclared_variables(tree))
        guards = [one for one in tree.find_all(nodes.Filter) if one.name in ("default", "d")]
        tests = [one for one in tree.find_all(nodes.Test) if one.name in ("defined", "undefined")]
        guarded = [one.node for one in guards] + [one.node for one in tests]
        self.required = self.names - {_WHOLE, *(n.name for n in guarded if type(n) is nodes.Name)}

    def _variables(self, record: Record) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        for name in self.names:
            field = find_field(name, record)
            if field is None and name == _WHOLE:
                variables[name] = {key: _comparable(value) for key, value in record.items()}
            elif field is not None and record[field] is not None:
                variables[name] = _comparable(record[field])
            else:
                fault = "null." if field else "missing." + did_you_mean(name, record)
                variables[name] = jinja2.StrictUndefined(f"The field {name!r} is {fault}")
        return variables


class Template(_Jinja):
    """A text with `{{ field }}` in it."""

    def __init__(self, source: str) -> None:
        with _explained("It is no template"):
            self._parse(source)
            self._template = _JINJA.from_string(source)

    def render(self, record: Record) -> Rendered:
        with _explained():
            parts = list(self._template.generate(self._variables(record)))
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
            value = self._evaluate(self._variables(record))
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


def _number(value: Any, kind: Callable[[Any], Any] = float) -> Any:
    """Jinja's own filters would make 0 of it."""
    try:
        return kind(value)
    except (TypeError, ValueError):
        raise InputError(f"{value!r:.40} is not a number like 12 or 1.5.") from None


def _compared(relation: Callable[[Any, Any], Any]) -> Callable[[str, Any], Any]:
    def compare(text: str, other: Any) -> Any:
        if not isinstance(other, int | float) or isinstance(other, bool):
            return relation(text[:], other)
        whole = isinstance(other, int) and text.strip().isdecimal()
        return relation(_number(text[:], int if whole else float), other)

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


_JINJA = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    finalize=_spelled,
    keep_trailing_newline=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_JINJA.globals.clear()  # A field may be called range.
_JINJA.filters.update(tojson=_as_json, float=_number, int=lambda value: _number(value, int))
del _JINJA.filters["random"]  # No seed would reach it.
