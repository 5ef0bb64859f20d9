"""Translates Anthropic's messages, content blocks and tools into those of a chat completion."""

import re
from collections.abc import Sequence
from typing import Any

from ....errors import InputError, UnsupportedError
from ...http import notes
from ...prompts import tool_definition

_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*[\w-]+=[^;\n]*;?)*\s*")
"""Claude Code's first system block. It changes with each request, ahead of all that is cached."""
_UNREAD = "This document could not be read. Only text can, so extract its text first."
_MAX_REFERENCED = 1 << 24
Part = str | dict[str, Any]
"""A text, or an image block."""


class Conversation:
    """A request's messages and tools, in a chat completion's form.

    A deferred tool is defined where a block refers to it, so loading one changes no earlier token.
    """

    def __init__(
        self, system: Any, messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]]
    ) -> None:
        # A search that the server should run never happens here, so it could load no tool.
        deferring = not any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        self._tools = [one for tool in tools if (one := _function(tool, deferring=deferring))]
        self._named = {str(tool.get("name")): tool for tool in self._tools}
        self._removed: set[str] = set()
        self._referenced = 0
        self.messages = self._system(system, "system")
        last_user = max((n for n, m in enumerate(messages) if m.get("role") == "user"), default=0)
        for index, message in enumerate(messages):
            if message.get("role") != "system":
                self.messages += self._turns(message, f"messages[{index}]")
            elif index > last_user or message.get("clear_at") != "next_user_message":
                self.messages += self._system(message.get("content") or "", f"messages[{index}]")

    @property
    def tools(self) -> list[dict[str, Any]]:
        return [tool for tool in self._tools if str(tool.get("name")) not in self._removed]

    def _system(self, content: Any, where: str) -> list[dict[str, Any]]:
        parts = self._parts(content, where)
        if parts and isinstance(parts[0], str):
            parts[0] = _BILLING_HEADER.sub("", parts[0])
        parts = list(filter(None, parts))
        return [{"role": "system", "content": _joined(parts)}] if parts else []

    def _turns(self, message: dict[str, Any], where: str) -> list[dict[str, Any]]:
        """The results of tools are messages of their own, which go first."""
        role, content = message.get("role"), message.get("content")
        results, calls, thoughts, others = [], [], [], []
        blocks: list[Any] = content if isinstance(content, list) else [content]
        for block in blocks:
            match block:
                case {"type": "tool_result"}:
                    text = _joined(self._parts(block.get("content") or "", where, of_tool=True))
                    if block.get("is_error"):
                        text = f"Error: {text}" if isinstance(text, str) else ["Error:", *text]
                    results.append(
                        {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
                    )
                case {"type": "tool_use"}:
                    call = {key: block.get(key) for key in ("id", "name")}
                    calls.append(call | {"arguments": block.get("input")})
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                case {"type": "redacted_thinking"}:
                    pass  # Only Anthropic can read it.
                case _:
                    others.append(block)
        parts = self._parts(others, where, of_tool=bool(results))
        own = {"role": role, "content": _joined(parts), "tool_calls": calls}
        own["reasoning_content"] = "".join(thoughts) or None
        return [*results, own] if others or calls or thoughts or not results else results

    def _parts(self, content: Any, where: str, *, of_tool: bool = False) -> list[Part]:
        parts: list[Part] = []
        for block in content if isinstance(content, list) else [content]:
            match block:
                case str(text) | {"type": "text", "text": str(text)}:
                    parts.append(text)
                case {"type": "image"}:
                    parts.append(block)
                case {"type": "document", "source": dict(source)}:
                    parts += _tagged(block, self._document(source, where, of_tool=of_tool))
                case {"type": "search_result", "content": inner}:
                    parts += _tagged(block, self._parts(inner, where))
                case {"type": "tool_reference", "tool_name": str(name)} | {
                    "type": "tool_addition",
                    "tool": {"name": str(name)},
                }:
                    parts.append(self._reference(name))
                case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                    if function := _function(tool | {"defer_loading": True}, deferring=True):
                        if self._named.setdefault(name, function) is function:
                            self._tools.append(function)
                        parts.append(self._reference(name))
                case {"type": "tool_removal", "tool": {"name": str(name)}}:
                    self._removed.add(name)
                    parts.append(f"The tool {name} is no longer available.")
                case {"type": str(kind)} if kind not in ("text", "document", "search_result"):
                    raise UnsupportedError(
                        f"{where} has a block of the type {kind!r:.40}: not supported. "
                        "Send its text."
                    )
                case _:
                    raise InputError(
                        f"{where} has the content {block!r:.80}. Give a text or blocks."
                    )
            if isinstance(block, dict) and _asks_for_citations(block):
                notes.ignore(["citations"])
        return parts

    def _document(self, source: dict[str, Any], where: str, *, of_tool: bool) -> list[Part]:
        match source:
            case {"type": "text", "data": str(content)} | {"type": "content", "content": content}:
                return self._parts(content, where)
        if not of_tool:
            raise UnsupportedError(
                f"{where} has a document that is a PDF, a URL or a stored file: not supported. "
                "Send its text."
            )
        # An agent cannot take a result back, so a refusal would end its session.
        notes.note("A tool's document is not text. The model is told that it could not be read.")
        return [_UNREAD]

    def _reference(self, name: str) -> str:
        if (tool := self._named.get(name)) is None:
            return f"The tool {name} is not available."
        self._removed.discard(name)
        if not tool.get("defer_loading"):
            return f"The tool {name} is available."
        text = tool_definition(tool)
        self._referenced += len(text)
        if self._referenced > _MAX_REFERENCED:
            raise InputError(f"The referenced tools have over {_MAX_REFERENCED:,} characters.")
        return text


def _function(tool: dict[str, Any], *, deferring: bool) -> dict[str, Any] | None:
    if tool.get("type") not in (None, "custom"):
        notes.note(f"Tools of the type {tool['type']!r:.40} are not supported, and left out.")
        return None
    function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
    deferred = {"defer_loading": True} if deferring and tool.get("defer_loading") else {}
    return function | {"parameters": tool.get("input_schema")} | deferred


def _asks_for_citations(block: dict[str, Any]) -> bool:
    return isinstance(asked := block.get("citations"), dict) and bool(asked.get("enabled"))


def _tagged(block: dict[str, Any], parts: list[Part]) -> list[Part]:
    """A document or a search result between tags, after the fields that describe it."""
    labels = [
        f"<{key}>{block[key]}</{key}>"
        for key in ("source", "title", "context")
        if isinstance(block.get(key), str)
    ]
    return [f"<{block['type']}>", *labels, *parts, f"</{block['type']}>"]


def _joined(parts: list[Part]) -> str | list[Part]:
    """A text, or the parts if some are images."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts
