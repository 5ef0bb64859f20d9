"""Builds a grammar in llguidance's Lark, from markers in which some spellings are control tokens.

Its lexer is greedy and never goes back. So text that may hold anything ends in a lazy lexeme with
its closing marker, or where that is a control token, may not spell that token.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence

ANY = "/(?s:.*)/"
SPACE = "SPACE?"
_SPACES = r"\s+"


class LarkBuilder:
    """Collects the rules and lexemes of one grammar, and defines each only once."""

    def __init__(self, controls: Mapping[str, int], *, lead: str = SPACE) -> None:
        """`controls` are the tokens that markers may spell. `lead` may come before an `opening`."""
        self._controls, self._lead = controls, lead
        spellings = map(re.escape, sorted(controls, key=len, reverse=True))
        self._parts = re.compile(
            f"({'|'.join([*spellings, '@name|@key|@type|@id|@index|@arguments', _SPACES])})"
        )
        self.uses = Counter[str]()
        """How often each name was asked for."""
        self.void: set[str] = set()
        """The reserved names that turned out to match nothing, and have no definition."""
        self._names: dict[object, str] = {}
        self._bodies = {
            "SPACE": r"/[ \t\r\n]{1,64}/",
            "ID": "/[A-Za-z0-9_-]{1,40}/",
            "INDEX": "/[0-9]{1,4}/",
        }

    def text(self, start: str) -> str:
        lines = (f"{name}: {body}" for name, body in self._bodies.items())
        return "\n".join(["%llguidance {}", f"start: {start}", *lines])

    def rule(self, body: str, *, lazy: bool = False) -> str:
        name, new = self.reserve((body, lazy))
        if new:
            self.define(f"{name}[lazy]" if lazy else name, body)
        return name

    def reserve(self, key: object) -> tuple[str, bool]:
        """A rule's name before its body is known, and whether it is still to be defined."""
        new = key not in self._names
        name = self._names.setdefault(key, f"r{len(self._names)}")
        self.uses[name] += 1
        return name, new

    def define(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def lexeme(self, body: str) -> str:
        name, new = self.reserve(("lexeme", body))
        if new:
            self.define(name.upper(), body)
        return name.upper()

    def items(self, pattern: str, **values: str) -> list[str]:
        """`values` are the Lark for `@name` and its like."""
        items, values = list[str](), {"id": "ID", "index": "INDEX"} | values
        for part in filter(None, self._parts.split(pattern)):
            if part in self._controls:
                items.append(f"<[{self._controls[part]}]>")
            elif part.isspace():
                items += [] if items[-1:] == [SPACE] else [SPACE]
            else:
                items.append((part[0] == "@" and values.get(part[1:])) or literal(part))
        return items

    def mark(self, pattern: str, **values: str) -> str:
        return " ".join(self.items(pattern, **values)) or '""'

    def opening(self, items: Sequence[str]) -> str:
        """The items after optional space, which joins the first word, to rival other lexemes."""
        if is_token(items[0]):
            return " ".join([self._lead, *items])
        return " ".join([self.lexeme(f"{self._lead} {items[0]}"), *items[1:]])

    def at_once(self, items: Sequence[str]) -> str:
        """Like `opening`, but the first word wins over a longer lexeme that starts with it."""
        if is_token(items[0]):
            return self.opening(items)
        return " ".join([self.rule(self.opening(items[:1]), lazy=True), *items[1:]])

    def until(self, text: str, closer: str, *, lacks: str = "") -> str:
        """A text that matches the Lark of a lexeme, then a marker.

        The text lacks the marker's first word, or that of `lacks`, which the marker starts with.
        """
        word, rest = self._first_word(closer)
        text = f"(({text}) & {self.without(lacks or closer)})"
        if is_token(word[-1]):
            return " ".join([self.lexeme(" ".join([text, *word[:-1]])), word[-1], *rest])
        return " ".join([self.rule(f"{self.lexeme(text)} {word[0]}", lazy=True), *rest])

    def without(self, marker: str) -> str:
        """The Lark of any text that lacks a marker's first word."""
        return lacking([" ".join(map(self.spelled, self._first_word(marker)[0]))])

    def _first_word(self, pattern: str) -> tuple[list[str], list[str]]:
        """A marker's first item, with the control token that may end it, and its other items."""
        items = self.items(pattern.strip())
        size = 2 if not is_token(items[0]) and items[1:] and is_token(items[1]) else 1
        return items[:size], items[size:]

    def spelled(self, item: str) -> str:
        spellings = {f"<[{token}]>": spelling for spelling, token in self._controls.items()}
        return literal(spellings[item]) if item in spellings else item


def literal(text: str) -> str:
    return json.dumps(text)


def is_token(item: str) -> bool:
    return item.startswith("<[")


def lacking(lexemes: Sequence[str]) -> str:
    return f"~({ANY} ({' | '.join(lexemes)}) {ANY})"


def either(options: Sequence[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"
