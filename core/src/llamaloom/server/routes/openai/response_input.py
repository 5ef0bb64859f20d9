"""Reads the input items of the Responses API, stored ones included, as a chat's messages."""

import json
from typing import Any

from ....errors import InputError, UnsupportedError
from ...http.context import MAX_OBJECTS
from ...http.errors import HTTPError
from ...prompts import tool_definition
from ...response_store import ResponseStore
from .tools import SEARCH, Toolset, qualified

Item = dict[str, Any]


def not_stored(store: ResponseStore, name: str, status: int, **more: Any) -> HTTPError:
    """The same for what another key has stored as for what does not exist."""
    why = (
        "It was not stored, was deleted or evicted, or is from before a restart"
        if store.capacity
        else "This server stores no responses"
    )
    message = f"{name!r:.80} was not found. {why}. Send the whole conversation."
    return HTTPError(status, message, **more)


def whole_input(store: ResponseStore, previous: str | None, given: str | list[Item]) -> list[Item]:
    """The `previous` response's conversation and then the given items, with no reference left."""
    items: list[Item] = []
    if previous:
        if not (stored := store.get(previous)):
            code = "previous_response_not_found"
            raise not_stored(store, previous, 400, code=code, param="previous_response_id")
        items = [*json.loads(stored.input), *map(json.loads, stored.output.values())]
    room = store.capacity
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
        if item.get("type") == "item_reference" or {key for key in item if item[key]} == {"id"}:
            if (found := store.item(name := str(item.get("id")))) is None:
                raise not_stored(store, name, 404, param="input")
            if (room := room - len(found)) < 0:
                raise InputError("The referenced items are larger than the store. Send each once.")
            items.append(json.loads(found))
        else:
            items.append(item)
    if len(items) > MAX_OBJECTS:
        raise InputError(f"The conversation has more than {MAX_OBJECTS:,} items. Begin a new one.")
    return items


def read_items(items: list[Item], tools: Toolset) -> list[dict[str, Any]]:
    """The items that the model made in one turn become one message. Some items add to `tools`."""
    chat: list[dict[str, Any]] = []

    def reply() -> dict[str, Any]:
        if not (chat and chat[-1]["role"] == "assistant"):
            chat.append({"role": "assistant", "content": ""})
        return chat[-1]

    def call(item: Item, name: Any, arguments: Any) -> None:
        function = {"name": qualified(name, item.get("namespace")), "arguments": arguments}
        reply().setdefault("tool_calls", []).append(function | {"id": item.get("call_id")})

    def result(item: Item, content: Any) -> None:
        chat.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})

    for index, item in enumerate(items):
        match item.get("type", "message"):
            case "message" if item.get("role") == "assistant" and chat and not chat[-1]["content"]:
                reply()["content"] = item.get("content")
            case "message":
                chat.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                call(item, item.get("name"), item.get("arguments"))
            case "custom_tool_call":
                call(item, item.get("name"), {"input": item.get("input")})
            case "tool_search_call":
                call(item, SEARCH, item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                result(item, item.get("output"))
            case "tool_search_output":
                found = tools.extend(item.get("tools"), deferred=True)
                result(item, "\n".join(map(tool_definition, found)) or "No tool was found.")
            case "additional_tools":
                tools.extend(item.get("tools"), deferred=False)
            case "reasoning":
                if thought := _thought(item.get("content")) or _thought(item.get("summary")):
                    reply().setdefault("reasoning_content", []).append(thought)
            case kind:
                raise UnsupportedError(
                    f"input[{index}] has the type {kind!r:.40}: not supported. Send messages, "
                    "reasoning, and the calls and outputs of functions and custom tools."
                )
    last = chat[-1] if chat else {}
    if "reasoning_content" in last and not (last["content"] or "tool_calls" in last):
        chat.pop()  # No prefill: Codex retries a broken stream with the reasoning that it got.
    for message in chat:
        if "reasoning_content" in message:
            message["reasoning_content"] = "\n".join(message["reasoning_content"])
    return chat


def _thought(parts: Any) -> str:
    parts = parts if isinstance(parts, list) else []
    return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))
