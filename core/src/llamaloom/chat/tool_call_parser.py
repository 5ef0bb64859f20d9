"""Parses the tool calls in a model's reply, and streams their arguments as JSON."""

import re
from collections.abc import Sequence

from .arguments import parse_arguments
from .call_variants import call_leads, call_patterns
from .markers import Marker, ReplySyntax, marker
from .scanner import Event, Found, Scanner, Waiting
from .schemas import ToolSchema


class ToolCallParser:
    """Parses a reply's tool calls, from the point where one of `first_call_markers` has matched."""

    def __init__(self, syntax: ReplySyntax, scanner: Scanner) -> None:
        self._syntax, self._format, self._scan = syntax, syntax.format, scanner
        # The markers of many tools take long to compile, which the engine's thread must not do.
        self.first_call_markers = [
            head for lead in call_leads(self._format) for head in self._heads(lead)
        ]
        self._later_heads = self._heads(self._format.between)

    def _heads(self, lead: str) -> list[Marker]:
        """The markers that come before a call's arguments, one for each way to write a call."""
        names = tuple(self._syntax.tools)
        heads = dict.fromkeys(
            call.partition("@arguments")[0] for call in call_patterns(self._format)
        )
        return [marker(f"{lead} {head}", names) for head in heads] if names else []

    def parse(self, found: Found) -> Waiting[None]:
        """Add each call's name and arguments to the scanner's events. It yields for more text."""
        tails = dict.fromkeys(
            call.partition("@arguments")[2] for call in call_patterns(self._format)
        )
        ends = [marker(tail) for tail in tails if tail.strip()]
        while found:
            steps = self._parse_call(found[1], ends)
            # A call's first event has its id, so a call that ends with its id has to wait for it.
            yield from self._held_back(steps) if "@id" in "".join(tails) else steps
            found = yield from self._scan.at(self._later_heads)

    def _parse_call(self, head: re.Match[str], ends: Sequence[Marker]) -> Waiting[None]:
        self._emit_id(head)
        self._scan.events.append(("call", name := head["name"]))
        schema = ToolSchema(self._syntax.tools[name], strict=name in self._syntax.strict)
        yield from parse_arguments(self._scan, self._format.arguments, schema)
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
