"""Refuses a constraint with a part whose shortest text is endless or absurdly long.

llguidance works out all that is forced at once, and would only run into its process's limits.
"""

import heapq
import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from llamaloom.errors import ConstraintError
from llamaloom.hookspecs.schemas import resolve

MAX_SOURCE = 1_000_000
"""The characters of a constraint."""
_MAX_CHARACTERS = 100_000
_COUNT = r"\{\s*(?:\d+\s*)?(?:,\s*(?:\d+\s*)?)?\}|[*+?]"
# What is opened need not be closed, so that no text is searched twice.
_PATTERN = re.compile(
    rf"(?P<skip>(?<=\()\?(?:P?<\w+>|[a-z-]*:?)|(?<=[*+?}}])\?)|(?P<count>{_COUNT})|(?P<sign>[()|&])"
    r"|\\[a-zA-Z]\{[^{}]*\}|\\.|\[(?:\\.|[^\]\\])*\]?|.",
    re.DOTALL,
)
_LARK = re.compile(
    r'(?P<skip>\s+|(?:#|//)[^\n]*)|(?P<text>"(?:\\.|[^"\\])*"?)'
    r"|(?P<character>/\[\\x\{\w{6}\}\]/ ?)|/(?P<pattern>(?:\\.|[^/\\])+)/?"
    r"|(?P<rule>[\w-]+)(?:\[[^\n]{0,200}?\])?[ \t]*:|(?P<name>[\w-]+)|(?P<json>%json\s*)"
    rf"|(?P<count>{_COUNT}|~\s*\d+(?:\s*\.\.\s*\d+)?)|(?P<sign>[()|&])|<[^<>]+>|.",
    re.DOTALL,
)
Way = list[tuple[int, Hashable]]
"""Parts in a row, each with how often it must come. One that is not defined is a character."""


def check_schema(schema: dict[str, Any], what: str) -> None:
    parts = _Parts()
    parts.add_schema(schema)
    parts.check(what)


def check_lark(lark: str, what: str) -> None:
    parts = _Parts()
    parts.add_text("", lark, _LARK)
    parts.check(what)


def shortest_texts(parts: Mapping[Any, list[Way]]) -> dict[Any, float]:
    """Each part's length, or infinity. As in Dijkstra's search, the shortest are settled first."""
    shortest = dict.fromkeys(parts, math.inf)
    ways = [(part, way) for part, own in parts.items() for way in own]
    unsettled = [{one for count, one in way if count > 0 and one in parts} for _, way in ways]
    users = defaultdict(list)
    for index, needed in enumerate(unsettled):
        for one in needed:
            users[one].append(index)
    due = sorted((_length(way, shortest), n) for n, (_, way) in enumerate(ways) if not unsettled[n])
    while due:
        length, index = heapq.heappop(due)
        if shortest[part := ways[index][0]] == math.inf:
            shortest[part] = min(length, _MAX_CHARACTERS + 1)
            for user in users[part]:
                unsettled[user].remove(part)
                if not unsettled[user]:
                    heapq.heappush(due, (_length(ways[user][1], shortest), user))
    return shortest


def _length(way: Way, shortest: Mapping[Any, float]) -> float:
    return sum(count * shortest.get(one, 1) for count, one in way if count > 0)


class _Parts:
    def __init__(self) -> None:
        self._ways: dict[Hashable, list[Way]] = {}
        self._pointers: dict[Hashable, str] = {}

    def check(self, what: str) -> None:
        shortest = shortest_texts(self._ways)
        for part, ways in reversed(self._ways.items()):
            if (length := max(_length(way, shortest) for way in ways)) > _MAX_CHARACTERS:
                where = f" at {self._pointers[part]}" if part in self._pointers else ""
                fault = f"needs over {_MAX_CHARACTERS:,} characters"
                fault = "can never end" if length == math.inf else fault
                raise ConstraintError(f"{what} cannot be enforced{where}: a part of it {fault}.")

    def add_text(self, name: Hashable, text: str, words: re.Pattern[str]) -> Hashable:
        """Lark, or a regular expression. Its mistakes are for llguidance to find."""
        groups, at = [self._define(name)], 0
        while found := words.match(text, at):
            kind, word, at, way = found.lastgroup, found[0], found.end(), groups[-1][-1]
            if kind == "rule":
                groups = [self._define(found[kind])]
            elif kind == "count" and way:
                least = re.match(r"[{~]\s*(\d+)", word)
                times = _capped(float(least[1])) if least else word == "+"
                way[-1] = _capped(way[-1][0] * times), way[-1][1]
            elif kind == "text":
                way.append((len(word) - 2, None))
            elif kind == "pattern":
                way.append((1, self.add_text(object(), found[kind], _PATTERN)))
            elif kind == "json":
                try:
                    schema, at = json.JSONDecoder().raw_decode(text, at)
                except (ValueError, RecursionError):
                    break
                way.append((1, self.add_schema(schema)))
            elif word == "(":
                way.append((1, group := object()))
                groups.append(self._define(group))
            elif word == ")":
                del groups[max(len(groups) - 1, 1) :]
            elif kind == "sign":
                groups[-1].append([])
            elif kind != "skip":
                way.append((1, word if kind == "name" else None))
        return name

    def add_schema(self, root: Any) -> Hashable:
        scope, due = object(), list[tuple[str, dict[str, Any]]]()

        def part(schema: Any, pointer: str) -> Hashable:
            if isinstance(schema, dict) and (scope, pointer) not in self._ways:
                self._define((scope, pointer), pointer)
                due.append((pointer, schema))
            return scope, pointer

        def parts(schema: dict[str, Any], at: str, key: str) -> dict[Any, Hashable]:
            value = schema.get(key)
            named = value if isinstance(value, dict) else dict(enumerate(_listed(value)))
            return {name: part(item, f"{at}/{key}/{name}") for name, item in named.items()}

        whole = part(root, "#")
        while due:
            at, schema = due.pop()
            members, required = parts(schema, at, "properties"), _listed(schema.get("required"))
            more = part(schema.get("additionalProperties"), f"{at}/additionalProperties")
            first = [(1, one) for one in parts(schema, at, "prefixItems").values()]
            count, item = _count(schema, "minItems"), part(schema.get("items"), f"{at}/items")
            typed = self._define((scope, at, "type"), at)
            typed[:] = [
                [(1, members.get(str(key), more)) for key in required],
                [*first[:count], (count - len(first), item)],
                [(_count(schema, "minLength"), None)],
            ]
            if isinstance(pattern := schema.get("pattern"), str):
                typed.append([(1, self.add_text(object(), pattern, _PATTERN))])
            if schema.get("type") in ("object", "array"):
                typed[:] = [typed[schema["type"] == "array"]]
            way = [(1, None), (1, (scope, at, "type"))] + [
                (1, one) for one in parts(schema, at, "allOf").values()
            ]
            for key in "anyOf", "oneOf":
                if options := [[(1, one)] for one in parts(schema, at, key).values()]:
                    self._define((scope, at, key), at)[:] = options
                    way.append((1, (scope, at, key)))
            if isinstance(reference := schema.get("$ref"), str):
                way.append((1, part(resolve(reference, root), reference)))
            self._ways[scope, at] = [way]
        return whole

    def _define(self, part: Hashable, pointer: str | None = None) -> list[Way]:
        if pointer:
            self._pointers[part] = pointer
        self._ways[part] = [[]]
        return self._ways[part]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _count(schema: dict[str, Any], key: str) -> int:
    value = schema.get(key)
    return _capped(value) if isinstance(value, int | float) and value > 0 else 0


def _capped(count: float) -> int:
    return int(min(count, _MAX_CHARACTERS + 1))
