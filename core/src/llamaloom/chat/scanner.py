"""The text scanner under the output parser. Its generators yield when they need more text."""

import re
from collections.abc import Generator, Sequence
from typing import TypeVar

from .markers import Marker
from .messages import as_json

_T = TypeVar("_T")
Waiting = Generator[None, None, _T]
Event = tuple[str, str]
"""More "content", "reasoning", "inline" reasoning or "arguments", the name of a new "call", or
before that its "id"."""
Found = tuple[Marker, re.Match[str]] | None


class Scanner:
    """A reply's unparsed `text`, which is `final` once the reply has ended, and its `events`."""

    def __init__(self, *, has_content: bool) -> None:
        self.text, self.final, self.has_content = "", False, has_content
        self.events: list[Event] = []

    def until(
        self,
        marks: Sequence[Marker],
        kind: str | list[str],
        *,
        spaces: str = "drop before a marker",
        padding: str = "",
    ) -> Waiting[Found]:
        """Pass the text on up to a marker, or else to the end. A list collects it."""
        while True:
            text = self.text
            matches = [(mark, match) for mark in marks if (match := mark.whole.search(text))]
            found = min(matches, key=lambda one: (one[1].start(), -one[1].end()), default=None)
            begun = [] if self.final else [mark.begun.search(text) for mark in marks]
            certain = min((match.start() for match in begun if match), default=len(text))
            if found and found[1].start() >= certain:
                found = None
            passed = text[: found[1].start() if found else certain]
            open_ended = bool(marks) and not self.final
            if spaces == "drop" or (spaces != "keep" and (found or open_ended)):
                passed = passed.rstrip()
            elif found or open_ended:
                passed = passed.removesuffix(padding)
            self.text = text[found[1].end() if found else len(passed) :]
            if isinstance(kind, list):
                kind.append(passed)
            else:
                self.emit(kind, passed)
            if found or self.final:
                return found
            yield

    def at(self, marks: Sequence[Marker]) -> Waiting[Found]:
        """Take a marker if it comes next, after any whitespace."""
        while True:
            start = len(self.text) - len(self.text.lstrip())
            if self.final or not any(mark.begun.match(self.text, start) for mark in marks):
                break
            yield
        for mark in marks:
            if match := mark.whole.match(self.text, start):
                self.text = self.text[match.end() :]
                return mark, match
        return None

    def take(self, pattern: re.Pattern[str]) -> Waiting[str]:
        while not (match := pattern.match(self.text)) and not self.final:
            yield
        self.text = self.text[match.end() :] if match else ""
        return match[0] if match else ""

    def skip_space(self, kinds: str | None = None) -> Waiting[None]:
        while not self.text.lstrip(kinds) and not self.final:
            self.text = ""
            yield
        self.text = self.text.lstrip(kinds)

    def emit(self, kind: str, text: str) -> None:
        if kind == "escaped":
            kind, text = "arguments", as_json(text)[1:-1]
        if text:
            self.has_content |= kind in ("content", "inline")
            self.events.append((kind, text))
