"""Arguments as the `Keywords` of a Python call, `path='a.py', limit=5`, and Python's literals."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from ..lark import ANY, SPACE, either, literal
from ..markers import marker
from ..scanner import Scanner, Waiting
from ..ways import Way
from .bare_keys import bare_key, parse_bare_key, parse_literal
from .base import Key
from .json_object import JsonGrammar
from .strings import Quoting

_QUOTINGS = Quoting('"', python=True), Quoting("'", python=True)
# Templates do not escape quotes, so models may not. A quote ends no argument before these.
_GOES_ON = r"""[ \t\r\n]*([^ \t\r\n,)]|,[ \t\r\n]*["'])|\)[.:;)"']"""
_DECIDES = re.compile(r"\s*(\).|,\s*\S|[^\s,)])", re.DOTALL)
_ESCAPE = re.compile(
    r"""\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4}|.)""", re.DOTALL
)
_LONGEST_ESCAPE = 10


class PythonGrammar(JsonGrammar):
    """Python's literals, and JSON's."""

    spellings, trailing_comma = 2, True

    def string(self, way: Way) -> str:
        if way == Way("string"):  # An unknown escape, as in a path or a pattern, is two characters.
            return self.lark.lexeme(either([f"{literal(q)} {_rest(q)}" for q in "\"'"]))
        return self._quoted([self.text(way, quoting) for quoting in _QUOTINGS])

    def key(self, key: Key) -> str | None:
        texts = [self.key_text(key, quoting) for quoting in _QUOTINGS]
        return f"{self._quoted(texts)} {self.sign(':')}"

    def _quoted(self, texts: list[str]) -> str:
        quotes = (literal(quoting.quote) for quoting in _QUOTINGS)
        return self.lark.lexeme(
            either([f"{q} {text} {q}" for q, text in zip(quotes, texts, strict=True)])
        )


class KeywordGrammar(PythonGrammar):
    def call(self, way: Way) -> str | None:
        comma = self.sign(",")
        inside = self.members(way, self._argument, comma, f"({comma} | {SPACE})", '""')
        return inside and f"{SPACE} {inside}"

    def _argument(self, key: Key, schema: Any) -> str | None:
        if not (name := bare_key(self, key, "=")):
            self.schema.loosen("a key that is no Python keyword argument")
        return name and (value := self.value(schema, self._whole_argument)) and f"{name} {value}"

    def _whole_argument(self, ways: Sequence[Way]) -> str | None:
        if Way("string") not in ways:
            return self.literal(ways)
        options = [self.literal([way for way in ways if way.kind != "string"])]
        for quote in "\"'":
            more = self.lark.lexeme(f"{_rest(quote)} & (/{_GOES_ON}/ {ANY})")
            options.append(f"{self.lark.lexeme(f'{literal(quote)} {_rest(quote)}')} {more}*")
            triple = literal(quote * 3)
            options.append(self.lark.rule(rf"{triple} /([^\\]|\\(?s:.))*/ {triple}", lazy=True))
        return either([option for option in options if option])


def _rest(quote: str) -> str:
    """Any string after its opening quote."""
    return rf"/([^{quote}\\]|\\(?s:.))*{quote}/"


def parse(scan: Scanner) -> Waiting[None]:
    lead = "{"
    while True:
        yield from scan.at([marker(",")])
        yield from scan.skip_space()
        if not scan.text:
            return
        if scan.text[0] == ")":
            break
        scan.emit("arguments", lead)
        lead = ", "
        if not (yield from parse_bare_key(scan, "=")):
            return
        if not ((yield from _parse_string(scan, whole=True)) or (yield from parse_python(scan))):
            return
    scan.emit("arguments", "{}" if lead == "{" else "}")


def parse_python(scan: Scanner) -> Waiting[bool]:
    """Pass a literal on as JSON. False if the text ends within it."""

    def key() -> Waiting[bool]:
        found = (yield from _parse_string(scan)) and (yield from scan.at([marker(":")]))
        scan.emit("arguments", ": " if found else "")
        return bool(found)

    return parse_literal(scan, lambda: _parse_string(scan), key)


def _parse_string(scan: Scanner, *, whole: bool = False) -> Waiting[bool]:
    """Parse a string if one comes next. One that is a `whole` argument may hold its own quotes."""
    yield from scan.skip_space()
    if (quote := scan.text[:1]) not in ('"', "'"):
        return False
    yield from _wait_for(scan, 3)
    quote = quote * 3 if whole and scan.text.startswith(quote * 3) else quote
    scan.text = scan.text[len(quote) :]
    scan.emit("arguments", '"')
    marks = [marker(quote), marker("\\")]
    while found := (yield from scan.until(marks, "escaped", spaces="keep")):
        if found[0] is marks[1]:
            yield from _parse_escape(scan, quote)
            continue
        while whole and not (quote[1:] or scan.final or _DECIDES.match(scan.text)):
            yield
        if not whole or quote[1:] or not re.match(_GOES_ON, scan.text):
            scan.emit("arguments", '"')
            break
        scan.emit("escaped", quote)
    return True


def _parse_escape(scan: Scanner, quote: str) -> Waiting[None]:
    """What follows a backslash."""
    yield from _wait_for(scan, _LONGEST_ESCAPE)
    if not (found := _ESCAPE.match("\\" + scan.text[:_LONGEST_ESCAPE])):
        return
    escape, scan.text = found[0], scan.text[len(found[1]) :]
    if re.fullmatch(r"\\(u|U0000[dD]).{3,}|\\/", escape) and (escape != "\\/" or quote == '"'):
        # JSON has these too, and joins the halves of a surrogate pair.
        scan.emit("arguments", escape.replace("U0000", "u"))
    elif escape[2:] or escape[1] in "\n\\'\"abfnrtv0":
        scan.emit("escaped", codecs.decode(escape, "unicode_escape"))
    else:
        scan.emit("escaped", escape)


def _wait_for(scan: Scanner, size: int) -> Waiting[None]:
    while len(scan.text) < size and not scan.final:
        yield
