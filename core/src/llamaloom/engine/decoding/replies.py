"""Collects the parts of a chat's reply: its content, its reasoning and its tool calls."""

import itertools
import secrets
import string
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ...hookspecs import Frame
from ..results import ToolCall

_ID_LENGTH = 9


class Reader(Protocol):
    """An incremental parser of a reply's content, reasoning and tool calls."""

    def push(self, text: str, *, final: bool = False) -> list[tuple[str, str]]:
        """More "content", "reasoning" or "arguments", the name of a new "call", or its "id"."""

    def closing(self) -> tuple[str, str] | None:
        """What would end ongoing reasoning: line breaks, then the mark with those after it."""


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
    def output_parser(self, *, constrained: bool) -> Reader | None: ...


class ReplyParts(NamedTuple):
    """The content, reasoning and tool calls in some text of a reply."""

    text: str
    reasoning: str
    calls: list[ToolCall]


class Reply:
    """Collects a reply's parsed parts, and counts its reasoning against the budget."""

    def __init__(self, form: ReplyForm | None, *, constrained: bool = False) -> None:
        self._reader = form.output_parser(constrained=constrained) if form else None
        self._budget = form.budget if form and self._reader else None
        self._calls: list[ToolCall] = []
        self._parts: list[ReplyParts] = []

    def add(self, text: str, *, final: bool = False) -> ReplyParts:
        """Parse more text, and return the parts that have become certain."""
        if self._reader is None:
            self._parts.append(ReplyParts(text, "", []))
            return self._parts[-1]
        parts, written = [], ""
        for kind, part in self._reader.push(text, final=final):
            if kind == "call":
                self._calls.append(ToolCall(len(self._calls), _new_id() + written, part, ""))
                written = ""
            if kind == "id":  # `chat.formats.call_ids` takes it out again.
                written = f"_{part}"
            elif kind in ("call", "arguments"):
                call = replace(self._calls[-1], arguments="" if kind == "call" else part)
                parts.append(ReplyParts("", "", [call]))
            else:
                parts.append(
                    ReplyParts(part, "", []) if kind == "content" else ReplyParts("", part, [])
                )
        self._parts.append(_joined(parts))
        return self._parts[-1]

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
    calls = []
    each = (call for part in parts for call in part.calls)
    for _, group in itertools.groupby(each, lambda call: call.index):
        pieces = list(group)
        calls.append(replace(pieces[0], arguments="".join(piece.arguments for piece in pieces)))
    return ReplyParts("".join(p.text for p in parts), "".join(p.reasoning for p in parts), calls)


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
