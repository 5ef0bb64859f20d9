"""Arguments as a JSON object."""

import re
from collections.abc import Sequence
from typing import Any

from ..lark import SPACE, literal
from ..scanner import Scanner, Waiting
from ..ways import Way
from .base import ArgumentGrammar, Key, some
from .strings import JSON

_PART = re.compile(r'\\.|["{}\[\]]|[^\\"{}\[\]]+', re.DOTALL)


class JsonGrammar(ArgumentGrammar):
    """JSON, with any whitespace and escapes. Its relatives change how strings and keys look."""

    trailing_comma = False

    def call(self, way: Way) -> str | None:
        return self.literal([way])

    def literal(self, ways: Sequence[Way]) -> str | None:
        return some(map(self._literal, ways))

    def string(self, way: Way) -> str:
        return self.lark.lexeme(
            f"{literal(JSON.quote)} {self.text(way, JSON)} {literal(JSON.quote)}"
        )

    def key(self, key: Key) -> str | None:
        """A key with its colon."""
        quote = literal(JSON.quote)
        return f"{self.lark.lexeme(f'{quote} {self.key_text(key, JSON)} {quote}')} {self.sign(':')}"

    def sign(self, sign: str) -> str:
        return self.lark.lexeme(f"{SPACE} {literal(sign)} {SPACE}")

    def _literal(self, way: Way) -> str | None:
        if way.kind == "string":
            return self.string(way)
        if way.kind not in ("array", "object"):
            return self.multiples(way) or self.scalar(way)
        opener, closer = map(literal, "[]" if way.kind == "array" else "{}")
        comma, empty = self.sign(","), self.lark.lexeme(f"{SPACE} {closer}")
        end = f"{comma}? {empty}" if self.trailing_comma else empty
        if way.kind == "array":
            inside = self.items(way, self._item, comma, end, empty)
        else:
            inside = self.members(way, self._member, comma, end, empty)
        return inside and f"{self.lark.lexeme(f'{opener} {SPACE}')} {inside}"

    def _item(self, schema: Any) -> str | None:
        return self.value(schema, self.literal)

    def _member(self, key: Key, schema: Any) -> str | None:
        return (value := self._item(schema)) and (name := self.key(key)) and f"{name} {value}"


def parse(scan: Scanner) -> Waiting[None]:
    yield from scan.skip_space()
    depth, quoted = 0, False
    while part := (yield from scan.take(_PART)):
        scan.emit("arguments", part)
        quoted ^= part == '"'
        if not quoted and part in "{[]}":
            depth += 1 if part in "{[" else -1
            if depth <= 0:
                return
