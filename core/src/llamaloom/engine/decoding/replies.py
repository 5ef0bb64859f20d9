"""Collects the parts of a chat's reply: its content, its reasoning and its tool calls."""

import itertools
import secrets
import string
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ...hookspecs import Frame
from ..results import ToolCall
from .detokenizer import StopScanner, StopStrings

_ID_LENGTH = 9


class Reader(Protocol):
    """An incremental parser of a reply's content, reasoning and tool calls."""

    def push(self, text: str, *, final: bool = False, cut: bool = False) -> list[tuple[str, str]]:
        """More "content", "reasoning", "inline" reasoning or "arguments", or a new "call"'s name.

        The call's "id" may come before it. A `final` text is `cut` if the model did not end it.
        """

    @property
    def unparsed(self) -> int:
        """The number of characters at the end that wait for what follows them."""

    def closing(self) -> tuple[str, str] | None:
        """What would end ongoing reasoning: line breaks, then the mark with those after it."""


class Outline(Protocol):
    """Where a chat's messages are in its prompt. `chat.outline.Outline` implements it."""

    def branch_points(self) -> set[int]: ...
    def fallback_points(self) -> set[int]: ...
    def describe(self, position: int) -> str: ...


class ReplyForm(Protocol):
    """What generation needs to know of a chat's turn. `chat.turn.Turn` implements it."""

    @property
    def frame(self) -> Frame: ...
    @property
    def shown(self) -> Collection[int]: ...
    @property
    def stop(self) -> Sequence[str]: ...
    @property
    def budget(self) -> int | None: ...
    @property
    def outline(self) -> Callable[[Sequence[int]], Outline]: ...
    def output_parser(self, *, constrained: bool) -> Reader | None: ...


class ReplyParts(NamedTuple):
    """The content, reasoning and tool calls in some text of a reply."""

    text: str
    reasoning: str
    calls: list[ToolCall]


class Reply:
    """Collects a reply's parsed parts, and counts its reasoning against the budget.

    `stops` end its answer, and mean nothing in its reasoning or its tool calls.
    """

    def __init__(
        self, form: ReplyForm | None, stops: StopStrings | None = None, *, constrained: bool = False
    ) -> None:
        self._reader = form.output_parser(constrained=constrained) if form else None
        self._budget = form.budget if form and self._reader else None
        self._answer = StopScanner(stops or StopStrings())
        self._calls: list[ToolCall] = []
        self._parts: list[ReplyParts] = []
        self._length = 0

    @property
    def stopped(self) -> str:
        """The stop string that ended the answer, if one has."""
        return self._answer.stopped

    @property
    def settled(self) -> int:
        """The number of the reply's characters that no stop string has taken, or can take."""
        unparsed = self._reader.unparsed if self._reader else 0
        return self._length - unparsed - len(self._answer.withheld)

    def add(self, text: str, *, final: bool = False, cut: bool = False) -> ReplyParts:
        """Parse more text, and return the parts that have become certain. See `Reader.push`."""
        self._length += len(text)
        reader, parts, written = self._reader, [], ""
        events = reader.push(text, final=final, cut=cut) if reader else [("content", text)]
        for kind, part in events:
            if kind == "content":
                parts.append(ReplyParts(self._answer.push(part), "", []))
            elif kind == "id":  # `chat.formats.call_ids` takes it out again.
                written = f"_{part}"
            elif not self.stopped:
                parts += [self._end_of_answer(), self._part(kind, part, written)]
                written = ""
        self._parts.append(_joined([*parts, self._end_of_answer()] if final else parts))
        return self._parts[-1]

    def _end_of_answer(self) -> ReplyParts:
        return ReplyParts(self._answer.push("", final=True), "", [])

    def _part(self, kind: str, text: str, id_suffix: str) -> ReplyParts:
        if kind == "inline":
            return ReplyParts(text, "", [])
        if kind == "reasoning":
            return ReplyParts("", text, [])
        if kind == "call":
            self._calls.append(ToolCall(len(self._calls), _new_id() + id_suffix, text, ""))
            return ReplyParts("", "", self._calls[-1:])
        return ReplyParts("", "", [replace(self._calls[-1], arguments=text)])

    @property
    def stage(self) -> tuple[bool, int]:
        """Whether it is reasoning, and how many calls it has begun."""
        return bool(self._reader and self._reader.closing()), len(self._calls)

    def whole(self) -> ReplyParts:
        return _joined(self._parts)

    def overdue(self) -> tuple[str, str] | None:
        """What must come next to end the reasoning, once its budget is spent.

        Call it before each token that the model chooses.
        """
        if self._budget is None or not (self._reader and (closing := self._reader.closing())):
            return None
        self._budget -= 1
        return closing if self._budget < 0 else None


def _joined(parts: Sequence[ReplyParts]) -> ReplyParts:
    if len(parts) == 1:
        return parts[0]
    calls = []
    each = (call for part in parts for call in part.calls)
    for _, group in itertools.groupby(each, lambda call: call.index):
        pieces = list(group)
        calls.append(replace(pieces[0], arguments="".join(piece.arguments for piece in pieces)))
    return ReplyParts("".join(p.text for p in parts), "".join(p.reasoning for p in parts), calls)


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
