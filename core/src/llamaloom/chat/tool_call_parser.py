"""Parses the tool calls in a model's reply, and streams their arguments as JSON."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..hookspecs import Notation, Tagged
from . import schemas
from .markers import Marker, ReplySyntax, marker
from .messages import as_json
from .scanner import Event, Found, Scanner, Waiting

_JSON_PART = re.compile(r'\\.|["{}\[\]]|[^\\"{}\[\]]+', re.DOTALL)
_BARE = re.compile(r"[^\s,:{}\[\]]+(?=[\s,:{}\[\]])|\S(?<=[,:{}\[\]])")
_PYTHON = {"True": "true", "False": "false", "None": "null"}


class ToolCallParser:
    """Parses a reply's tool calls, from the point where one of `first_call_markers` has matched."""

    def __init__(self, syntax: ReplySyntax, scanner: Scanner) -> None:
        self._syntax, self._format, self._scan = syntax, syntax.format, scanner
        # The markers of many tools take long to compile, which the engine's thread must not do.
        self.first_call_markers = self._heads(self._format.before)
        self._later_heads = self._heads(self._format.between)

    def _heads(self, lead: str) -> list[Marker]:
        """The markers that come before a call's arguments, one for each way to write a call."""
        names = tuple(self._syntax.tools)
        heads = dict.fromkeys(call.partition("@arguments")[0] for call in self._format.calls)
        return [marker(f"{lead} {head}", names) for head in heads] if names else []

    def parse(self, found: Found) -> Waiting[None]:
        """Add each call's name and arguments to the scanner's events. It yields for more text."""
        tails = dict.fromkeys(call.partition("@arguments")[2] for call in self._format.calls)
        ends = [marker(tail) for tail in tails if tail.strip()]
        while found:
            steps = self._parse_call(found[1], ends)
            # A call's first event has its id, so a call that ends with its id has to wait for it.
            yield from self._held_back(steps) if "@id" in "".join(tails) else steps
            found = yield from self._scan.at(self._later_heads)

    def _parse_call(self, head: re.Match[str], ends: Sequence[Marker]) -> Waiting[None]:
        self._emit_id(head)
        self._scan.events.append(("call", head["name"]))
        yield from self._parse_arguments(head["name"])
        if tail := (yield from self._scan.at(ends)):
            self._emit_id(tail[1])

    def _emit_id(self, match: re.Match[str]) -> None:
        """Pass on what the model wrote of the id that the template will be given."""
        for group, text in match.groupdict().items():
            if group != "name" and f"@{group}" in self._format.call_id:
                self._scan.emit("id", text)

    def _held_back(self, steps: Waiting[None]) -> Waiting[None]:
        """Run the steps, and give their events only when they are done, with the id first."""
        scan, held = self._scan, list[Event]()
        earlier = len(scan.events)
        for _ in steps:
            held += scan.events[earlier:]
            del scan.events[earlier:]
            earlier = 0
            yield
        held += scan.events[earlier:]
        scan.events[earlier:] = sorted(held, key=lambda event: event[0] != "id")

    def _parse_arguments(self, name: str) -> Waiting[None]:
        syntax = self._format.arguments
        if isinstance(syntax, Tagged):
            yield from self._parse_tagged_arguments(syntax, self._syntax.tools[name])
        elif isinstance(syntax, Notation):
            yield from self._parse_notation_arguments(marker(syntax.quote))
        else:
            yield from self._parse_json_arguments()

    def _parse_json_arguments(self) -> Waiting[None]:
        yield from self._scan.skip_space()
        depth, quoted = 0, False
        while part := (yield from self._scan.take(_JSON_PART)):
            self._scan.emit("arguments", part)
            quoted ^= part == '"'
            if not quoted and part in "{[]}":
                depth += 1 if part in "{[" else -1
                if depth <= 0:
                    return

    def _parse_tagged_arguments(self, tags: Tagged, schema: dict[str, Any]) -> Waiting[None]:
        lead, ends = "{", [marker(tags.end)]
        while found := (yield from self._scan.at([marker(tags.key)])):
            self._scan.emit("arguments", f"{lead}{as_json(key := found[1][1])}: ")
            lead, options = ", ", schemas.ways(schemas.member(schema, key), schema)
            while len(self._scan.text) < len(tags.padding) and not self._scan.final:
                yield
            self._scan.text = self._scan.text.removeprefix(tags.padding)
            if all(schemas.is_text(way) for way in options):
                closed = yield from self._parse_string(ends, tags.padding)
            else:
                parts: list[str] = []
                closed = yield from self._scan.until(ends, parts, spaces="keep")
                self._scan.emit(
                    "arguments", _value("".join(parts).removesuffix(tags.padding), options)
                )
            if not closed:
                return
        self._scan.emit("arguments", "{}" if lead == "{" else "}")

    def _parse_notation_arguments(self, quote: Marker) -> Waiting[None]:
        depth = 0
        while self._scan.text or not self._scan.final:
            if (yield from self._scan.at([quote])):
                yield from self._parse_string([quote], "")
                continue
            yield from self._scan.skip_space()
            if not (part := (yield from self._scan.take(_BARE))):
                return
            if self._scan.text[:1] == ":" and part not in ",:{}[]":
                part = as_json(part)
            self._scan.emit("arguments", part + " " if part in ",:" else _PYTHON.get(part, part))
            depth += 1 if part in "{[" else -1 if part in "}]" else 0
            if depth <= 0:
                return

    def _parse_string(self, ends: Sequence[Marker], padding: str) -> Waiting[Found]:
        self._scan.emit("arguments", '"')
        found = yield from self._scan.until(ends, "escaped", spaces="keep", padding=padding)
        self._scan.emit("arguments", '"' if found else "")
        return found


def _value(text: str, options: Sequence[dict[str, Any]]) -> str:
    """JSON for what stood between tags. Where a string would do, it is the last resort."""
    spelled = _PYTHON.get(text.strip(), text.strip())
    try:
        value = json.loads(spelled, parse_constant=int)
    except (ValueError, RecursionError):
        return as_json(text)
    if all("const" in way and way["const"] != text for way in options if schemas.is_text(way)):
        return spelled
    fitting = not isinstance(value, str) and any(schemas.surely_fits(value, way) for way in options)
    return spelled if fitting else as_json(text)
