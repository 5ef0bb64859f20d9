"""Arguments as nested `Elements`: `<tags><item>a</item></tags><limit>5</limit>`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...hookspecs import Elements
from ..lark import SPACE, LarkBuilder, is_token
from ..markers import marker
from ..messages import as_json
from ..scanner import Scanner, Waiting
from ..schemas import ToolSchema
from ..ways import Way
from .base import ArgumentGrammar, Key, parse_string, some
from .raw_text import reconciled, typed_json


class ElementGrammar(ArgumentGrammar):
    spellings = 2

    def __init__(self, lark: LarkBuilder, schema: ToolSchema, syntax: Elements) -> None:
        super().__init__(lark, schema)
        self._start, self._end = syntax.start.split("@key"), syntax.end.split("@key")
        self._item = syntax.item

    def alternatives(self, ways: Sequence[Way]) -> Sequence[Way]:
        return reconciled(ways, self.schema)

    def call(self, way: Way) -> str | None:
        return self.members(way, self._element, '""', '""', '""')

    def _element(self, key: Key, schema: Any) -> str | None:
        slash = self._end[0].removeprefix(self._start[0])
        if not (name := self.tag_name(key, self._start[1], never_first=slash)):
            return None
        content = self.value(schema, self._content)
        start, end = self.lark.mark(self._start[1]), self.lark.mark(self._end[1])
        return content and f"{self._spaced(self._start[0])} {name} {start} {content} {name} {end}"

    def _content(self, ways: Sequence[Way]) -> str | None:
        """All from a start tag to the name in its end tag."""
        end, texts, options = self._spaced(self._end[0]), list[str | None](), []
        for way in self.alternatives([way for way in ways if way.kind == "array"]):
            options.append(self.items(way, self._listed, '""', end, end))
        for way in self.alternatives([way for way in ways if way.kind == "object"]):
            options.append(self.members(way, self._element, '""', end, end))
        for way in ways:
            if way.kind == "string":
                texts.append(self.text(way))
            elif way.kind not in ("array", "object"):
                texts += [self.scalar(way), '""' if way.kind == "null" else None]
        if text := some(texts):
            options.append(self.lark.until(text, self._end[0], lacks=self._start[0]))
        return some(options)

    def _listed(self, schema: Any) -> str | None:
        found = self._element(Key(self._item), schema)
        return found and self.lark.rule(found)

    def _spaced(self, pattern: str) -> str:
        """A marker whose first word takes the space before it in, to rival a text."""
        first, *rest = self.lark.items(pattern)
        start = f"{SPACE} {first}"
        return " ".join([start if is_token(first) else self.lark.lexeme(start), *rest])


@dataclass
class _Parent:
    """An element whose children are being parsed."""

    ways: Sequence[Way]
    brackets: str = ""
    """Those of an array or an object, once its first child tells which it is."""
    size: int = 0


def parse(scan: Scanner, syntax: Elements, schema: ToolSchema) -> Waiting[None]:
    start, start_name = map(marker, syntax.start.split("@key"))
    end, end_name = map(marker, syntax.end.split("@key"))
    parents = [_Parent(schema.ways(schema.root), "{}")]
    found = yield from scan.at([end, start])
    while found and (found[0] is start or parents[1:]):
        parent, parts = parents[-1], list[str]()
        if found[0] is end:
            scan.emit("arguments", parents.pop().brackets[1])
        else:
            if not (yield from scan.until([start_name], parts, spaces="keep")):
                return
            ways = _open_child(scan, parent, "".join(parts), syntax, schema)
            if all(way.kind == "string" for way in ways):
                found = yield from parse_string(scan, [end])
            else:
                found = yield from scan.until([end, start], parts := [], spaces="keep")
                if found and found[0] is start:
                    parents.append(_Parent(ways))
                    continue
                scan.emit("arguments", _leaf("".join(parts), ways, schema) if found else "")
        if not (found and (yield from scan.until([end_name], []))):
            return
        found = yield from scan.at([end, start])
    if found:  # That end tag is the call's own.
        scan.text = found[1][0] + scan.text
    if not parents[1:]:
        scan.emit("arguments", "}" if parents[0].size else "{}")


def _open_child(
    scan: Scanner, parent: _Parent, name: str, syntax: Elements, schema: ToolSchema
) -> list[Way]:
    arrays = [way for way in parent.ways if way.kind == "array"]
    objects = [way for way in parent.ways if way.kind == "object"]
    listed = any(name in way.members for way in objects)
    parent.brackets = parent.brackets or (
        "[]" if arrays and name == syntax.item and not listed else "{}"
    )
    scan.emit("arguments", ", " if parent.size else parent.brackets[0])
    parent.size += 1
    if parent.brackets == "[]":
        return schema.member_ways(arrays, parent.size - 1)
    scan.emit("arguments", f"{as_json(name)}: ")
    return schema.member_ways(objects, name)


def _leaf(text: str, ways: Sequence[Way], schema: ToolSchema) -> str:
    """An empty element is the first of "", [], {} and null that its schema allows."""
    for value in () if text.strip() else (text, list[Any](), dict[str, Any](), None):
        if schema.fits(value, ways, unsure=False):
            return as_json(value)
    return typed_json(text, [way for way in ways if way.kind not in ("array", "object")], schema)
