"""What the argument syntaxes share: the walk over a schema, scalars, and members in any order."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..lark import ANY, LarkBuilder, either, literal
from ..markers import Marker
from ..patterns import (
    EVERY,
    MAX_COUNT,
    Characters,
    IrregularPatternError,
    characters,
    pattern_to_lark,
    without,
)
from ..scanner import Found, Scanner, Waiting
from ..schemas import ToolSchema
from ..ways import ANY_WAYS, Way
from . import numbers
from .any_order import any_order
from .strings import RAW, Quoting

WORDS = {True: ("true", "True"), False: ("false", "False"), None: ("null", "None")}
"""In JSON and in Python."""
_MAX_DEPTH = 40
_UNREACHABLE = 1 << 24  # No reply is that long.
_MAX_UNLISTED = 16
_MAX_CHECKED_LENGTH = 64  # Beside a pattern. llguidance searches the product of the two.


class Key(NamedTuple):
    """A listed key's `name`, or else any key that matches the `patterns` and is not `taken`."""

    name: str | None
    taken: Sequence[str] = ()
    patterns: tuple[str, ...] = ()


class ArgumentGrammar(ABC):
    """Builds the grammar of one tool's arguments. Each method gives Lark, or None for no value."""

    spellings = 1
    """How many of the spellings in `WORDS` it has."""

    def __init__(self, lark: LarkBuilder, schema: ToolSchema) -> None:
        self.lark, self.schema = lark, schema

    def arguments(self) -> str:
        ways = [way for way in self.schema.ways(self.schema.root) if way.kind == "object"]
        if not (found := some(map(self.call, self.alternatives(ways)))):
            self.schema.loosen("a schema that allows no arguments at all")
        return found or str(self.call(Way("object")))

    def alternatives(self, ways: Sequence[Way]) -> Sequence[Way]:
        """The objects that the arguments may be, as far as the syntax can tell them apart."""
        return ways

    @abstractmethod
    def call(self, way: Way) -> str | None:
        """The object that is the arguments as a whole."""

    def value(self, schema: Any, build: Callable[[Sequence[Way]], str | None]) -> str | None:
        """A rule that `build` makes from a schema's alternatives. It may refer to itself."""
        if len(self.schema.path) > _MAX_DEPTH and schema is not True:
            self.schema.loosen("such deep nesting")
            schema = True
        owner = None if schema is True else self.schema
        name, new = self.lark.reserve((build.__qualname__, owner, json.dumps(schema)))
        if new:
            size = self.lark.uses[name]
            if body := build(self.schema.ways(schema)):
                self.lark.define(name, body)
            elif self.lark.uses[name] > size:
                self.schema.loosen("a recursion that allows no value")
                self.lark.define(name, str(build(ANY_WAYS)))
            else:
                self.lark.void.add(name)
        return None if name in self.lark.void else name

    def scalar(self, way: Way) -> str | None:
        """A lexeme for a number, a boolean or null."""
        if way.kind in ("boolean", "null"):
            values = way.values or ((True, False) if way.kind == "boolean" else (None,))
            words = [word for value in values for word in WORDS[value][: self.spellings]]
            return self.lark.lexeme(either(list(map(literal, words))))
        if way.values:
            values = tuple(v for v in way.values if not any(v % step for step in way.steps if step))
            found = some(map(numbers.exactly, values if self.schema.strict else way.values))
            return found and self.lark.lexeme(found)
        if way.steps:
            self.schema.loosen("multipleOf")
        for name, body in numbers.LEXEMES.items():
            self.lark.define(name, body)
        found = numbers.between(way.least, way.most, whole=way.kind == "integer")
        return found and self.lark.lexeme(found)

    def multiples(self, way: Way) -> str | None:
        """llguidance's own rule for a strict `multipleOf`, if that is what a number has."""
        if way.values or len(way.steps) != 1 or not self.schema.strict:
            return None
        bounds = {"minimum": way.least, "maximum": way.most}
        if way.kind == "integer":
            rounded = zip(bounds.items(), (math.ceil, math.floor), strict=True)
            bounds = {key: to(at) if abs(at) < math.inf else at for (key, at), to in rounded}
        bounds = {key: max(-(2**53), min(at, 2**53)) for key, at in bounds.items()}
        schema = {"type": way.kind, "multipleOf": way.steps[0], **bounds}
        return self.lark.rule(f"%json {json.dumps(schema)}")

    def text(self, way: Way, quoting: Quoting = RAW) -> str:
        """A lexeme's body for the inside of a string."""

        def spell(allowed: Characters) -> str:
            return self.lark.lexeme(quoting.spell(allowed))

        rules = []
        if way.values:
            if not without(characters("".join(way.values)), EVERY):
                rules.append(either([self.spelled(value, quoting) for value in way.values]))
            else:
                self.schema.loosen("a lone surrogate")
        for pattern in dict.fromkeys(way.patterns):
            try:
                if rules and not self.schema.strict:
                    raise IrregularPatternError
                rules.append(pattern_to_lark(pattern, spell, wide=not self.schema.strict))
            except IrregularPatternError:
                self.schema.loosen("a pattern")
        if not way.values and (count := self.count(way)) != "*":
            longest = way.least if way.most >= _UNREACHABLE else way.most
            if rules and not self.schema.strict and longest > _MAX_CHECKED_LENGTH:
                self.schema.loosen("a length beside a pattern")
            else:
                rules.append('""' if count == "{0,0}" else spell(EVERY) + count)
        return f"({' & '.join(rules) or spell(EVERY) + '*'})"

    def spelled(self, text: str, quoting: Quoting) -> str:
        if not (quoting.quote and text):
            return literal(text)
        return " ".join(self.lark.lexeme(quoting.spell(((n, n),))) for n in map(ord, text))

    def bounds(self, way: Way) -> tuple[int, int | None]:
        """The least and the most size of a string or an array."""
        if way.least > MAX_COUNT or MAX_COUNT < way.most < _UNREACHABLE:
            self.schema.loosen(f"a size over {MAX_COUNT:,}")
        least = 0 if way.least > MAX_COUNT else math.ceil(max(way.least, 0))
        return least, None if way.most > MAX_COUNT else max(math.floor(way.most), least)

    def count(self, way: Way) -> str:
        return _times(*self.bounds(way))

    def items(
        self, way: Way, item: Callable[[Any], str | None], separator: str, end: str, empty: str
    ) -> str | None:
        """An array's items and its `end`, or else `empty`."""
        least, most = self.bounds(way)
        rules = []
        for index in range(len(way.members) + 1)[:most]:
            self.schema.path.append(f"prefixItems/{index}" if index in way.members else "items")
            rule = item(way.member(index))
            self.schema.path.pop()
            if not rule:
                most = index
                break
            rules.append(rule)
        if most is not None and least > most:
            return None
        if not rules:
            return empty
        more = _times(max(least - len(rules), 0), most and most - len(rules))
        rest = end if more == "{0,0}" else f"({separator} {rules[-1]}){more} {end}"
        for index in range(len(rules) - 1, 0, -1):
            rest = self.lark.rule(f"{separator} {rules[index]} {rest}")
            rest = rest if index < least else either([rest, end])
        return f"{rules[0]} {rest}" if least else either([f"{rules[0]} {rest}", empty])

    def members(
        self,
        way: Way,
        member: Callable[[Key, Any], str | None],
        separator: str,
        end: str,
        empty: str,
    ) -> str | None:
        """An object's members in any order and its `end`, or else `empty`."""
        listed: dict[str, str] = {}
        for key in dict.fromkeys([*way.required, *way.members]):
            self.schema.path.append(f"properties/{key}")
            if without(characters(key), EVERY):
                self.schema.loosen("a lone surrogate")
            elif rule := member(Key(key), way.member(key)):
                listed[key] = rule
            self.schema.path.pop()
        if any(key not in listed for key in way.required) or way.most < len(way.required):
            return None
        free, allowance = None, self._free_keys(way, len(listed))
        if allowance != 0:
            self.schema.path.append("additionalProperties")
            taken = tuple(
                k for k in [*way.required, *way.members] if not without(characters(k), EVERY)
            )
            free = member(Key(None, taken, way.patterns), way.member(-1))
            self.schema.path.pop()
        if way.least > max(len(way.required), 1):
            self.schema.loosen("minProperties")
        options = [] if way.required or way.least > 0 else [empty]
        if listed or free:
            rules = tuple(listed.values())
            options.append(
                any_order(
                    self.lark,
                    self.schema,
                    rules,
                    len(way.required),
                    free,
                    allowance,
                    separator,
                    end,
                )
            )
        return some(options)

    def _free_keys(self, way: Way, listed: int) -> int | None:
        """How many keys may come beside the listed ones. None is any number."""
        allowance = None
        if not self.schema.is_open(way):
            allowance = 0
        elif way.others is None and way.members:
            allowance = _MAX_UNLISTED
        if way.most < (_UNREACHABLE if allowance is None else listed + allowance):
            if listed == len(way.required) and way.most - listed < 64:
                return int(way.most - listed)
            self.schema.loosen("maxProperties")
        return allowance

    def key_text(self, key: Key, quoting: Quoting = RAW, within: str = "") -> str:
        """A lexeme's body for a key. A free one is also `within` that."""
        if key.name is not None:
            return self.spelled(key.name, quoting)
        rules = [within] if within else []
        if key.patterns or not within:
            rules.append(self.text(Way("string", patterns=key.patterns), quoting))
        if key.taken:
            rules.append(f"~{either([self.spelled(name, quoting) for name in key.taken])}")
        return f"({' & '.join(rules)})"

    def tag_name(self, key: Key, after: str, *, never_first: str = "\n") -> str | None:
        """A key within a tag, where it ends at the text `after` it."""
        if key.name is None:
            shape = rf"/[^\n\x{{{ord(after[0]):x}}}]+/ & ~({literal(never_first)} {ANY})"
            return self.lark.lexeme(self.key_text(key, within=shape))
        if key.name and after.split()[0] not in key.name and not key.name.startswith(never_first):
            return literal(key.name)
        self.schema.loosen("a key that would end its tag")
        return None


def parse_string(scan: Scanner, ends: Sequence[Marker], padding: str = "") -> Waiting[Found]:
    """Pass the text up to a marker on as a JSON string."""
    scan.emit("arguments", '"')
    found = yield from scan.until(ends, "escaped", spaces="keep", padding=padding)
    scan.emit("arguments", '"' if found else "")
    return found


def some(options: Iterable[str | None]) -> str | None:
    found = [option for option in options if option]
    return either(found) if found else None


def _times(least: int, most: int | None) -> str:
    return "*" if (least, most) == (0, None) else f"{{{least},{'' if most is None else most}}}"
