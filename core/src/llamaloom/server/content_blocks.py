"""A reply as content blocks, which is how Anthropic's API and OpenAI's Responses give it."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ..engine.results import Chunk, Completion, ToolCall


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(16).hex()}"


@dataclass
class ContentBlock:
    """One block of a reply: reasoning, text or a tool call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None
    id: str = field(default_factory=lambda: os.urandom(16).hex())
    text: str = ""
    """The text so far, or a tool call's arguments."""
    last: bool = False

    @property
    def arguments(self) -> Any:
        """A tool call's, parsed. They are empty if it has only begun, or was cut off."""
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            return {}


class ContentBlocks:
    """Groups a reply's chunks into content blocks."""

    def __init__(self) -> None:
        self.all: list[ContentBlock] = []

    @property
    def open(self) -> ContentBlock | None:
        return self.all[-1] if self.all and not self.all[-1].last else None

    def changes(self, part: Chunk | Completion) -> Iterator[tuple[str, ContentBlock, str]]:
        """Yield a chunk's events: "start", "more" with its text, or "stop". One block is open."""
        pieces: list[tuple[Literal["reasoning", "text", "call"], str, ToolCall | None]]
        pieces = [("reasoning", part.reasoning_content, None), ("text", part.text, None)]
        pieces += [("call", call.arguments, call) for call in part.tool_calls]
        for kind, text, call in pieces:
            if not (text or call):
                continue
            last = self.all[-1] if self.all else None
            if not last or last.kind != kind or (call and last.call and call.id != last.call.id):
                if last:
                    yield "stop", last, ""
                self.all.append(last := ContentBlock(kind, len(self.all), call))
                yield "start", last, ""
            if text:
                last.text += text
                yield "more", last, text
        if isinstance(part, Completion) or part.completion:
            if not self.all:  # Clients read the first block without looking.
                self.all.append(ContentBlock("text", 0, None))
                yield "start", self.all[0], ""
            self.all[-1].last = True
            yield "stop", self.all[-1], ""

    @classmethod
    def of(cls, completion: Completion) -> list[ContentBlock]:
        return [block for change, block, _ in cls().changes(completion) if change == "start"]
