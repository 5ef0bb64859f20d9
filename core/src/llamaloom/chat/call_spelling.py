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
    spellers = {name: _Speller(tool["function"]["parameters"]) for name, tool in tools.items()}
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            speller = spellers.get(function["name"]) or _Speller({})
            function["arguments"] = speller.respelled(function["arguments"], [speller.root])


class _Speller:
    """Spells one tool's arguments. The work for a value does not grow with the schema's size."""

    def __init__(self, root: Message) -> None:
        self.root = root
        self._targets: dict[int, Any] = {}
        self._ranks: dict[int, dict[str, int]] = {}  # Both are by the id of a part of the schema.

    def respelled(self, value: Any, schemas: list[Any]) -> Any:
        if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT:
            return int(value)
        if not (value and isinstance(value, list | dict)):
            return value
        options = list(self._alternatives(schemas))
        if isinstance(value, list):
            items = [option["items"] for option in options if "items" in option]
            return [self.respelled(item, items) for item in value]
        listed = [one["properties"] for one in options if isinstance(one.get("properties"), dict)]
        listed.sort(key=lambda properties: -sum(key in properties for key in value))
        others = [one["additionalProperties"] for one in options if "additionalProperties" in one]
        keys = dict.fromkeys([*(key for one in listed for key in self._shared(one, value)), *value])
        return {
            key: self.respelled(value[key], [one[key] for one in listed if key in one] or others)
            for key in keys
        }

    def _shared(self, properties: Message, value: Message) -> list[str]:
        """The value's keys that are listed, in that order."""
        if id(properties) not in self._ranks:
            self._ranks[id(properties)] = {key: rank for rank, key in enumerate(properties)}
        ranks = self._ranks[id(properties)]
        return sorted(filter(ranks.__contains__, value), key=ranks.__getitem__)

    def _alternatives(self, schemas: list[Any]) -> Iterator[Message]:
        """The schemas, and those that they refer to or combine."""
        pending = schemas[:_MAX_SCHEMAS]
        for schema in pending:
            if isinstance(schema, dict):
                yield schema
                inner = [self._target(schema)] if "$ref" in schema else []
                for combinator in "allOf", "anyOf", "oneOf":
                    if isinstance(schema.get(combinator), list):
                        inner += schema[combinator][:_MAX_SCHEMAS]
                pending += inner[: _MAX_SCHEMAS - len(pending)]

    def _target(self, schema: Message) -> Any:
        if id(schema) not in self._targets:
            self._targets[id(schema)] = _referred(schema["$ref"], self.root)
        return self._targets[id(schema)]


def _referred(reference: object, root: Message) -> Any:
    schema: Any = root
    for key in str(reference).split("/")[1:]:
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
