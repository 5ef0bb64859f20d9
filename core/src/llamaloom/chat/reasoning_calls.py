"""Tool calls that a model writes before it has closed its reasoning.

They count only if the model then ends its reply. If more reasoning or an answer follows, it was
merely thinking about them. So they are held back until that is known.
"""

import re

from .markers import Marker, ReplySyntax, marker
from .scanner import Event, Scanner, Waiting
from .tool_call_parser import ToolCallParser


def try_calls(
    syntax: ReplySyntax, scan: Scanner, found: tuple[Marker, re.Match[str]]
) -> Waiting[tuple[str, list[Event]]]:
    """Take the calls whose first marker was `found`. Return their text, and their events."""
    trial, pieces = Scanner(has_content=False), [found[1][0]]
    parsing = ToolCallParser(syntax, trial).parse(found)
    while True:
        pieces.append(scan.text)
        trial.text, trial.final, scan.text = trial.text + scan.text, scan.final, ""
        if next(parsing, "done"):
            break
        yield
    seen = "".join(pieces)
    text = seen[: len(seen) - len(trial.text)].rstrip()
    scan.text = seen[len(text) :]
    starts = [at for at, (kind, _) in enumerate(trial.events) if kind == "call"]
    events = trial.events if syntax.parallel or not starts[1:] else trial.events[: starts[1]]
    return text, events


def nothing_follows(syntax: ReplySyntax, scan: Scanner) -> Waiting[bool]:
    """Whether the reply ends here, but for the markers that close calls and reasoning."""
    assert syntax.reasoning
    form = syntax.format
    closers = [marker(one) for one in (form.after, syntax.reasoning[1], form.ending) if one.strip()]
    while True:
        rest = scan.text.lstrip()
        for closer in closers:
            if match := closer.whole.match(rest):
                rest = rest[match.end() :].lstrip()
        if scan.final or not any(closer.begun.match(rest) for closer in closers):
            return not rest
        yield
