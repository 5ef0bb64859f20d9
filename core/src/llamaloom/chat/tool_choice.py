"""Which of a request's tools the model may call, which it is shown, and what they take."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError, did_you_mean
from ..hookspecs import Message


def callable_names(tools: Mapping[str, Message], choice: str | Mapping[str, Any]) -> list[str]:
    if choice == "required" and not tools:
        raise InputError("tool_choice is 'required', but there are no tools.")
    if isinstance(choice, str):
        return [] if choice == "none" else list(tools)
    function = choice.get("function", choice)
    name = function.get("name") if isinstance(function, Mapping) else None
    if not isinstance(name, str) or name not in tools:
        raise InputError(
            f"tool_choice is {choice!r:.80}, which names none of the tools: {', '.join(tools)}."
            f"{did_you_mean(str(name), tools)}"
        )
    return [name]


def listed_tools(tools: Mapping[str, Message], callable_tools: Sequence[str]) -> list[Message]:
    """The tools that the template lists. A deferred one is defined by a message, if at all."""
    deferred = {name for name, tool in tools.items() if tool["function"].get("defer_loading")}
    if deferred.issuperset(callable_tools):  # The model would know of nothing to call.
        deferred -= set(callable_tools)
    return [tool for name, tool in tools.items() if callable_tools and name not in deferred]


def closed_schema(schema: Message, *, native: bool) -> Message:
    """A tool that lists no parameters takes none.

    A model with no `native` format was not trained on tools, and copies keys from the prompt into
    its arguments. So it gets only those that are listed, unless the schema allows more.
    """
    said = {key for key, value in schema.items() if value} - {"type", "title", "description"}
    if not native and "properties" in said:
        said -= {"properties", "required", "$defs", "definitions", "$schema"}
        listed, required = schema["properties"], schema.get("required") or []
        known = isinstance(listed, dict) and isinstance(required, list)
        said |= set() if known and set(map(str, required)) <= listed.keys() else {"required"}
    return schema if said else {"additionalProperties": False} | schema
