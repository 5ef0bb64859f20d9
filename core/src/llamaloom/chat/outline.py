"""Finds where a chat's tools and messages are among its prompt's tokens.

The chat is rendered once more with a tag around each text. The characters on both sides of a tag
then give its place in the real prompt. An outline only guides caching and the log, so one that a
template has confused cannot change an answer.
"""

import bisect
import itertools
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..errors import ChatTemplateError
from ..hookspecs import Message, Tokenizer

_CONTEXT = 24  # Bytes on each side of a tag.
_SLACK = 64  # How much earlier than in the tagged rendering a place may come.
_ROLES = ("system", "user", "assistant", "tool")


class _Place(NamedTuple):
    """The start or the end of a text."""

    position: int
    message: int
    """Its message's index, or the number of messages for the tools."""
    is_end: bool


@dataclass(frozen=True)
class Outline:
    """The places of a prompt's texts, in their order."""

    places: Sequence[_Place]
    roles: Sequence[str]

    def branch_points(self) -> set[int]:
        """The lengths at which later prompts are likely to diverge.

        Another chat shares the system prompt and the tools, and perhaps what an agent puts before
        the user's first words. The next user message has many templates drop the reasoning of all
        replies since the last one. And an agent may append a text to the last message, which can
        change its last token.
        """
        roles = [*self.roles, "assistant"]
        users = [one for one in self.places if roles[one.message] == "user"]
        first_reply = roles.index("assistant")
        opening = [one.position for one in users if one.message < first_reply and not one.is_end]
        ends = [one.position - 1 for one in (*users[-1:], *self.places[-1:]) if one.is_end]
        return {*opening[:1], *opening[-1:], *ends}

    def fallback_points(self) -> set[int]:
        """Where a chat with other tools, or with another system prompt, would diverge."""
        roles = [*self.roles, "system"]
        opening = list(itertools.takewhile(lambda one: roles[one.message] == "system", self.places))
        return {one.position for one in (*opening[:3], *opening[-1:])}

    def describe(self, position: int) -> str:
        """Where a token is, such as "in message 3 (tool)"."""
        passed = [one for one in self.places if one.position <= position]
        if not passed:
            return "before the first message" if self.places else ""
        _, index, is_end = passed[-1]
        if index == len(self.roles):
            return "in the tools"
        role = self.roles[index] if self.roles[index] in _ROLES else "another role"
        return f"{'after' if is_end else 'in'} message {index} ({role})"


def find_outline(
    messages: list[Message],
    tools: Sequence[Message],
    render: Callable[[list[Message], list[Message]], str],
    tokenizer: Tokenizer,
    tokens: Sequence[int],
) -> Outline:
    """The outline of `tokens`, which `render` wrote for these messages and tools."""
    tag, roles = f"X{secrets.token_hex(6)}X", [message["role"] for message in messages]
    tagged = [_tagged(message, f"{tag}{index}") for index, message in enumerate(messages)]
    # The tools in between would take long to render, and hold no tag.
    ends = [_with_name_tagged(tool, f"{tag}{len(roles)}") for tool in (*tools[:1], *tools[1:][-1:])]
    try:
        parts = re.split(rf"{tag}(\d+)([SE])", render(tagged, ends))
    except ChatTemplateError:
        return Outline([], roles)
    known = {token: tokenizer.piece(token, special=True) for token in set(tokens)}
    pieces = [known[token] for token in tokens]
    token_ends = list(itertools.accumulate(map(len, pieces)))
    texts = [text.encode(errors="replace") for text in parts[::3]]
    found = zip(_offsets(texts, b"".join(pieces)), parts[1::3], parts[2::3], strict=True)
    places = [
        _Place(bisect.bisect(token_ends, offset), int(index), kind == "E")
        for offset, index, kind in found
        if offset is not None
    ]
    return Outline(places, roles)


def _offsets(texts: Sequence[bytes], prompt: bytes) -> Iterator[int | None]:
    """Where each of `texts` but the last ends in the prompt, which may have more between them."""
    whole, end, drift = b"".join(texts), 0, 0
    for text in texts[:-1]:
        end += len(text)
        start = max(0, end - _CONTEXT)
        around = whole[start : end + _CONTEXT]
        if not prompt.startswith(around, start + drift):
            if (found := prompt.find(around, max(0, start + drift - _SLACK))) < 0:
                yield None
                continue
            drift = found - start
        yield end + drift


def _tagged(message: Message, tag: str) -> Message:
    def around(text: str) -> str:
        """Templates trim texts, and test whether they are empty."""
        return text.replace(core, f"{tag}S{core}{tag}E", 1) if (core := text.strip()) else text

    tagged, content = dict(message), message["content"]
    if isinstance(content, str):
        tagged["content"] = around(content)
    else:
        tagged["content"] = [part | {"text": around(part["text"])} for part in content]
    if "reasoning_content" in message:
        tagged["reasoning_content"] = around(message["reasoning_content"])
    if "tool_calls" in message:
        tagged["tool_calls"] = [_with_name_tagged(call, tag) for call in message["tool_calls"]]
    return tagged


def _with_name_tagged(tool: Message, tag: str) -> Message:
    return tool | {"function": tool["function"] | {"name": f"{tag}S{tool['function']['name']}"}}
