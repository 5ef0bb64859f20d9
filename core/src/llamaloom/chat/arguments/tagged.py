"""Arguments that are `Tagged`, each between tags: `<parameter=path>a.py</parameter>`."""

import re
from collections.abc import Sequence
from typing import Any

from ...hookspecs import Tagged
from ..lark import ANY, SPACE, LarkBuilder, either, literal
from ..markers import Marker, marker
from ..messages import as_json
from ..scanner import Found, Scanner, Waiting
from ..schemas import ToolSchema
from ..ways import Way
from .base import Key, parse_string, some
from .keywords import PythonGrammar
from .raw_text import reconciled, typed_json

_STRING = re.compile(r""""(\\.|[^"\\])*"|'(\\.|[^'\\])*'|(?P<open>["'].*)""", re.DOTALL)


class TaggedGrammar(PythonGrammar):
    """A string stands as it is, and any other value is a literal of JSON or of Python."""

    def __init__(self, lark: LarkBuilder, schema: ToolSchema, syntax: Tagged) -> None:
        super().__init__(lark, schema)
        self._tags = syntax

    def alternatives(self, ways: Sequence[Way]) -> Sequence[Way]:
        return ways if self._tags.types else reconciled(ways, self.schema)

    def call(self, way: Way) -> str | None:
        return self.members(way, self._argument, SPACE, '""', '""')

    def _argument(self, key: Key, schema: Any) -> str | None:
        before, after = self._tags.key.split("@key")
        if not (name := self.tag_name(key, after)):
            return None
        value = self.value(schema, self._typed if self._tags.types else self._untyped)
        return value and f"{self.lark.mark(before)} {name} {value}"

    def _typed(self, ways: Sequence[Way]) -> str | None:
        """All after the key, where the tag says whether the value is a string."""
        after, (string, *others) = self._tags.key.split("@key")[1], map(literal, self._tags.types)
        texts = some(self._padded(way) for way in ways if way.kind == "string")
        rest = self._literals([way for way in ways if way.kind != "string"])
        return some(
            [
                texts and f"{self.lark.mark(after, type=string)} {self._closed(texts)}",
                rest and f"{self.lark.mark(after, type=either(others))} {rest}",
            ]
        )

    def _untyped(self, ways: Sequence[Way]) -> str | None:
        """All after the key. The lexer cannot go back, so no literal may start as a text does."""
        strings = [way for way in ways if way.kind == "string"]
        nested = [way for way in ways if way.kind in ("array", "object")]
        open_ended = any(not way.values for way in strings)
        if _any_text(ways, self.schema):
            strings, ways, nested = [Way("string")], [], []
        options = [self._literals(nested if strings else ways)]
        if strings:
            scalars = (self.scalar(way) for way in ways if way not in (*strings, *nested))
            texts = [
                *map(self._padded, strings),
                *(f"{SPACE} {one} {SPACE}" for one in scalars if one),
            ]
            text = either(texts)
            if nested and open_ended:
                text = rf"{text} & ~(/\s*[\[{{]/ {ANY})"
            if self._tags.verbatim:
                opener, closer = self._tags.verbatim
                whole = self.lark.until(
                    either(list(map(self.text, strings))), closer + self._tags.end
                )
                options.append(f"{self.lark.mark(opener)} {whole}")
                text = f"{text} & ~({literal(opener)} {ANY})"
            options.append(self._closed(text))
        value = some(options)
        return value and f"{self.lark.mark(self._tags.key.split('@key')[1])} {value}"

    def _literals(self, ways: Sequence[Way]) -> str | None:
        value = self.literal(ways)
        return value and f"{SPACE} {value} {SPACE} {self.lark.mark(self._tags.end)}"

    def _closed(self, text: str) -> str:
        return self.lark.until(text, self._tags.end)

    def _padded(self, way: Way) -> str:
        """A string with the padding that the parser takes off, which may be missing."""
        text, pad = self.text(way), literal(self._tags.padding)
        if way == Way("string") or not self._tags.padding:
            return text
        if not self.schema.strict:
            return f"{pad}? {text} {pad}?"
        text = f"({pad} {text} | {text} & ~({pad} {ANY}))"
        return f"{text} {pad} | {text} & ~({ANY} {pad})"


def parse(scan: Scanner, syntax: Tagged, schema: ToolSchema) -> Waiting[None]:
    before, after = map(marker, syntax.key.split("@key"))
    objects = [way for way in schema.ways(schema.root) if way.kind == "object"]
    lead, ends = "{", [marker(syntax.end)]
    while (yield from scan.at([before])):
        parts: list[str] = []
        if not (found := (yield from scan.until([after], parts, spaces="keep"))):
            return
        scan.emit("arguments", f"{lead}{as_json(key := ''.join(parts))}: ")
        lead, ways = ", ", schema.member_ways(objects, key)
        if syntax.types:
            ways = [Way("string")] if found[1]["type"] == syntax.types[0] else [Way("null")]
        if (yield from _skip(scan, "".join(syntax.verbatim[:1]))):
            closed = yield from parse_string(scan, [marker(syntax.verbatim[1] + syntax.end)])
        else:
            yield from _skip(scan, syntax.padding)
            if all(way.kind == "string" for way in ways):
                closed = yield from parse_string(scan, ends, syntax.padding)
            else:
                closed, text = yield from _collect(scan, ends, _any_text(ways, schema))
                text = text.removesuffix(syntax.padding)
                scan.emit("arguments", typed_json(text, ways, schema))
        if not closed:
            return
    scan.emit("arguments", "{}" if lead == "{" else "}")


def _any_text(ways: Sequence[Way], schema: ToolSchema) -> bool:
    """Whether the grammar lets a value be any text, which the first end tag ends."""
    nested = any(way.kind in ("array", "object") for way in ways)
    open_ended = any(way.kind == "string" and not way.values for way in ways)
    return Way("string") in ways or (nested and open_ended and not schema.strict)


def _collect(scan: Scanner, ends: Sequence[Marker], any_text: bool) -> Waiting[tuple[Found, str]]:
    """A value's text. An end tag within the strings of an array or an object is part of it."""
    parts: list[str] = []
    while True:
        found = yield from scan.until(ends, parts, spaces="keep")
        text = "".join(parts)
        nested = not any_text and text.lstrip().startswith(("[", "{"))
        if not (found and nested and any(one["open"] for one in _STRING.finditer(text))):
            return found, text
        parts.append(found[1][0])


def _skip(scan: Scanner, text: str) -> Waiting[bool]:
    """Take exactly this text if it comes next."""
    while text.startswith(scan.text) and text != scan.text and not scan.final:
        yield
    found = bool(text) and scan.text.startswith(text)
    scan.text = scan.text.removeprefix(text)
    return found
