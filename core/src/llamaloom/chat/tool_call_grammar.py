"""The grammar that constrains a tool call's arguments to the tool's JSON Schema."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..errors import ConstraintError
from ..hookspecs import Notation, Tagged
from ..hookspecs.schemas import ANNOTATION_FORMATS, Schema
from . import schemas
from .lark import ANY, SPACE, LarkBuilder, either, literal
from .messages import as_json
from .schemas import FORMATS

JsonLark = Callable[[Schema, str], str]
_Member = tuple[str, str]
"""The rule for a key with its value, and how often it comes: "", "?" or "*"."""
# Models write JSON with spaces or without.
_LAYOUT = {"x-guidance": {"item_separator": ", ?", "key_separator": ": ?"}}
_MAX_UNORDERED = 6  # Each subset of the keys takes a rule.
_INTEGER = "-?(0|[1-9][0-9]{0,17})"
_SCALARS = {
    "null": '"null" | "None"',
    "boolean": '"true" | "false" | "True" | "False"',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]{{1,17}})?/",
}
_ASCII = {r"\d": "[0-9]", r"\D": "[^0-9]", r"\w": "[0-9A-Za-z_]", r"\W": "[^0-9A-Za-z_]"}
_ASCII |= {"/": r"\/", "\n": r"\n", "\r": r"\r"}


class ArgumentGrammar:
    """Builds the grammar of one tool's arguments: as JSON, between tags, or in a notation."""

    def __init__(self, lark: LarkBuilder, name: str, schema: Schema, json_lark: JsonLark) -> None:
        self._lark, self._root, self._json_lark = lark, schema, json_lark
        self._what, self._path = f"The schema of the tool {name!r}", ["#"]

    def grammar(self, form: Tagged | Notation | None) -> str:
        if form is None:
            return self._lark.rule(self._json_lark(self._root | _LAYOUT, self._what))
        try:
            ways = schemas.ways(self._root, self._root)
            if len(ways) != 1 or ways[0].get("type") != "object":
                raise ConstraintError("this model's form of calls needs one object")
            if isinstance(form, Notation):
                return self._notation(self._root, form)
            return self._tagged(ways[0], form)
        except (ConstraintError, TypeError, ValueError, AttributeError, RecursionError) as error:
            if self._what in str(error):
                raise
            cause = error if isinstance(error, ConstraintError) else f"it is malformed ({error})"
            where = "/".join(self._path)
            raise ConstraintError(f"{self._what} cannot be enforced at {where}: {cause}.") from None

    def _tagged(self, way: Schema, tags: Tagged) -> str:
        def one(key: str, schema: Any) -> str:
            value = self._between_tags(schemas.ways(schema, self._root, self._lark.visits), tags)
            return f"{self._lark.mark(tags.key, key=key)} {value}"

        members = self._members(way, list(way.get("properties", ())), one)
        if len(members) > _MAX_UNORDERED:
            return self._in_order(members, SPACE)
        return self._in_any_order(tuple(members))

    def _between_tags(self, ways: Sequence[Schema], tags: Tagged) -> str:
        lark, pad = self._lark, literal(tags.padding)
        if {"type": "string"} in ways:  # Any other value is a string too.
            return lark.until(ANY, tags.end)
        texts = []
        if any(map(schemas.is_text, ways)):
            texts = [
                text
                for way in ways
                if (text := _text(way) if schemas.is_text(way) else _plain(way))
            ]
            ways = [way for way in ways if not (schemas.is_text(way) or _plain(way))]
        values = [_SCALARS[way["type"]] for way in ways if way.get("type") in ("null", "boolean")]
        if rest := [way for way in ways if way.get("type") not in ("null", "boolean")]:
            values.append(self._json({"anyOf": rest}))
        options = [f"{pad} {either(values)} {pad} {lark.mark(tags.end)}"] if values else []
        if texts:
            options.append(lark.until(f"{pad} {either(texts)}", tags.end, padding=tags.padding))
        return _some(options)

    def _notation(self, schema: Any, form: Notation) -> str:
        name, new = self._lark.reserve((self._what, json.dumps(schema)))
        if new:
            ways = schemas.ways(schema, self._root, self._lark.visits)
            self._lark.define(name, _some([self._noted(way, form) for way in ways]))
        return name

    def _noted(self, way: Schema, form: Notation) -> str:
        lark, value = self._lark, way.get("const")
        if schemas.is_text(way):
            return f"{lark.mark(form.quote)} {lark.until(_text(way), form.quote)}"
        if isinstance(value, list):
            items = [{"const": item} for item in value]
            way = {"type": "array", "prefixItems": items, "items": False}
        elif isinstance(value, dict):
            members = {key: {"const": item} for key, item in value.items()}
            way = {"type": "object", "properties": members, "required": list(value)}
            way["additionalProperties"] = False
        if way.get("type") == "array":
            return f'"[" {self._items(way, form)} "]"'
        if way.get("type") != "object":
            return _SCALARS["null"] if way.get("type") == "null" else self._json(way)

        def one(key: str, schema: Any) -> str:
            if key.startswith('"') and re.search(r"[\s,:{}\[\]]", json.loads(key)):
                key = f"{lark.mark(form.quote)} {key} {lark.mark(form.quote)}"
            return f'{key} ":" {self._notation(schema, form)}'

        keys = sorted(way.get("properties", ()), key=str.lower)
        return f'"{{" {self._in_order(self._members(way, keys, one), literal(","))} "}}"'

    def _items(self, way: Schema, form: Notation) -> str:
        schemas.refuse_others(way, allowed={"type", "items", "prefixItems", "minItems", "maxItems"})
        first = [self._notation(item, form) for item in way.get("prefixItems", ())]
        least, most = way.get("minItems", 0), way.get("maxItems")
        if first or most == 0 or way.get("items") is False:
            if not least <= len(first[:most]):
                raise ConstraintError("minItems beyond prefixItems cannot be enforced in this form")
            return ' "," '.join(first[:most])
        item = self._notation(way.get("items", True), form)
        more = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        listed = item if most == 1 else f'{item} ("," {item}){{{more}}}'
        return listed if least else f"({listed})?"

    def _members(
        self, way: Schema, keys: Iterable[str], one: Callable[[str, Any], str]
    ) -> list[_Member]:
        """As in llama.cpp, an object that lists keys gets others only if it says so."""
        allowed = {"type", "properties", "required", "additionalProperties"}
        if way.get("propertyNames") in (True, {}, {"type": "string"}):
            allowed.add("propertyNames")
        schemas.refuse_others(way, allowed=allowed)
        listed, required = way.get("properties", {}), dict.fromkeys(way.get("required", []))
        others = way.get("additionalProperties", not listed)
        members = []
        for key in dict.fromkeys([*keys, *required]):
            if key in required or listed[key] is not False:
                self._path += ["properties", key]
                rule = self._lark.rule(one(literal(key), listed.get(key, others or True)))
                members.append((rule, "" if key in required else "?"))
                del self._path[-2:]
        if others is not False:
            taken = "".join(f" & ~{literal(key)}" for key in listed)
            key = self._lark.lexeme(f"/[A-Za-z0-9_][A-Za-z0-9_.-]{{0,63}}/{taken}")
            members.append((self._lark.rule(one(key, others)), "*"))
        return members

    def _in_order(self, members: Sequence[_Member], separator: str) -> str:
        first = following = '""'
        for rule, count in reversed(members):
            later = self._lark.rule(f"({separator} {rule}){count} {following}")
            own = f"{rule} {later if count == '*' else following}"
            first, following = self._lark.rule(f"{own} | {first}" if count else own), later
        return first

    def _in_any_order(self, members: tuple[_Member, ...]) -> str:
        name, new = self._lark.reserve(members)
        if new:
            options = ['""'] if all(count for _, count in members) else []
            for index, (rule, count) in enumerate(members):
                rest = members if count == "*" else members[:index] + members[index + 1 :]
                options.append(f"{rule} {SPACE} {self._in_any_order(rest)}")
            self._lark.define(name, either(options))
        return name

    def _json(self, schema: Schema) -> str:
        alone = schemas.standing_alone(schema, self._root) | _LAYOUT
        return self._lark.rule(self._json_lark(alone, f"{self._what}, in {'/'.join(self._path)},"))


def _some(options: Sequence[str]) -> str:
    if not options:
        raise ConstraintError("no value is allowed")
    return either(options)


def _plain(way: Schema) -> str:
    """A lexeme for a value that is no string, if it is a simple one."""
    if "const" in way:
        return literal(as_json(way["const"]))
    return _SCALARS.get(way["type"], "") if len(way) == 1 else ""


def _text(way: Schema) -> str:
    if "const" in way:
        return literal(way["const"])
    most = int(way["maxLength"]) if "maxLength" in way else ""
    rules = [f"(?s:.{{{int(way.get('minLength', 0))},{most}}})"]
    if (pattern := way.get("pattern")) is not None:
        if schemas.IRREGULAR.search(pattern):
            raise ConstraintError("a pattern cannot look around or refer back")
        rules.append("|".join(map(_anchored, _alternatives(pattern))))
    if way.get("format", ANNOTATION_FORMATS[0]) not in ANNOTATION_FORMATS:
        if way["format"] not in FORMATS:
            raise ConstraintError(f"the format {way['format']!r} is none of {', '.join(FORMATS)}")
        rules.append(FORMATS[way["format"]])
    escaped = (re.sub(r"(?s)\\.|.", lambda part: _ASCII.get(part[0], part[0]), r) for r in rules)
    return f"({' & '.join(f'/{rule}/' for rule in escaped)})"


def _alternatives(pattern: str) -> list[str]:
    found, depth = [""], 0
    for part in re.findall(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|.", pattern):
        depth += {"(": 1, ")": -1}.get(part, 0)
        if part == "|" and not depth:
            found.append("")
        else:
            found[-1] += part
    return found


def _anchored(pattern: str) -> str:
    """A pattern that is searched for, as one for the whole text."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if re.search(r"(?<!\\)\$\Z", pattern) else "(?s:.*)"
    return f"{start}({pattern[0 if start else 1 : None if end else -1]}){end}"
