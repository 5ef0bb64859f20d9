"""Gives the tool calls in a chat's history one spelling, whichever a client has sent back.

Clients parse a call and write it anew: some sort its keys, and JavaScript turns 1.0 into 1. The
spelling here depends on the request alone, so an answer never depends on what ran before it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..hookspecs import Message

_MAX_EXACT = 2**53
_MAX_SCHEMAS = 64  # That are looked at for one value. References may form a cycle.


def respell_calls(messages: list[Message], tools: Mapping[str, Message]) -> None:
    """Put each call's keys in the order of its tool's schema, and write whole numbers as such.

    That is how models mostly write them. Keys that the schema lacks follow, in the given order.
    """
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            tool = tools.get(function["name"])
            schema = tool["function"]["parameters"] if tool else {}
            function["arguments"] = _respelled(function["arguments"], [schema], schema)


def _respelled(value: Any, schemas: list[Any], root: Message) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT:
        return int(value)
    if not isinstance(value, list | dict):
        return value
    options = list(_alternatives(schemas, root))
    if isinstance(value, list):
        items = [option["items"] for option in options if "items" in option]
        return [_respelled(item, items, root) for item in value]
    listed = [one["properties"] for one in options if isinstance(one.get("properties"), dict)]
    listed.sort(key=lambda properties: -sum(key in properties for key in value))
    others = [one["additionalProperties"] for one in options if "additionalProperties" in one]
    keys = dict.fromkeys([*(key for one in listed for key in one if key in value), *value])
    return {
        key: _respelled(value[key], [one[key] for one in listed if key in one] or others, root)
        for key in keys
    }


def _alternatives(schemas: list[Any], root: Message) -> Iterator[Message]:
    """The schemas, and those that they refer to or combine."""
    pending = schemas[:_MAX_SCHEMAS]
    for schema in pending:
        if isinstance(schema, dict):
            yield schema
            inner = [_referred(schema["$ref"], root)] if "$ref" in schema else []
            for combinator in "allOf", "anyOf", "oneOf":
                if isinstance(schema.get(combinator), list):
                    inner += schema[combinator]
            pending += inner[: _MAX_SCHEMAS - len(pending)]


def _referred(reference: object, root: Message) -> Any:
    schema: Any = root
    for key in str(reference).split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
