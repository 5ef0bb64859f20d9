"""Arguments in a `Notation`, as Gemma 4 writes them: `{path:<|"|>a.py<|"|>,limit:5}`."""

from ...hookspecs import Notation
from ..lark import LarkBuilder
from ..markers import marker
from ..scanner import Scanner, Waiting
from ..schemas import ToolSchema
from ..ways import Way
from .bare_keys import bare_key, parse_bare_key, parse_literal
from .base import Key, parse_string, some
from .json_object import JsonGrammar


class NotationGrammar(JsonGrammar):
    spellings = 2

    def __init__(self, lark: LarkBuilder, schema: ToolSchema, syntax: Notation) -> None:
        super().__init__(lark, schema)
        self._quote = syntax.quote

    def string(self, way: Way) -> str:
        return self._quoted(self.text(way))

    def key(self, key: Key) -> str | None:
        quoted = f"{self._quoted(self.key_text(key))} {self.sign(':')}"
        return self.lark.rule(str(some([bare_key(self, key, ":", self._quote), quoted])))

    def _quoted(self, text: str) -> str:
        return f"{self.lark.mark(self._quote)} {self.lark.until(text, self._quote)}"


def parse(scan: Scanner, syntax: Notation) -> Waiting[None]:
    quotes = [marker(syntax.quote)]

    def string() -> Waiting[bool]:
        if found := (yield from scan.at(quotes)):
            yield from parse_string(scan, quotes)
        return bool(found)

    def key() -> Waiting[bool]:
        if not (yield from string()):
            return (yield from parse_bare_key(scan, ":"))
        found = yield from scan.at([marker(":")])
        scan.emit("arguments", ": " if found else "")
        return bool(found)

    yield from parse_literal(scan, string, key)
