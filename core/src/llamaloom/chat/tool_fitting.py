"""Rewrites the schemas of tools that a chat template fails on. Grammars still see the originals."""

from collections.abc import Callable
from typing import Any

from ..hookspecs import Message
from .messages import as_json

_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def fit_tools(tools: list[Message], renders: Callable[[list[Message]], bool]) -> list[Message]:
    """Each tool in the fullest form that a template `renders`."""
    if renders(tools):
        return tools
    if half := len(tools) // 2:
        return fit_tools(tools[:half], renders) + fit_tools(tools[half:], renders)
    for rewrite in _without_type_lists, _flattened, _described:
        if renders(other := [tools[0] | {"function": rewrite(tools[0]["function"])}]):
            return other
    return tools


def _without_type_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(_without_type_lists, value)) if isinstance(value, list) else value
    copy = {key: _without_type_lists(item) for key, item in value.items()}
    if isinstance(copy.get("type"), list):
        copy["anyOf"] = [{"type": kind} for kind in copy.pop("type")]
    return copy


def _flattened(function: Message) -> Message:
    """Each argument with only a type and a description, which ends in the rest of its schema."""
    schema, properties = dict(function["parameters"]), {}
    listed, required = schema.pop("properties", None), schema.pop("required", None)
    for key, given in listed.items() if isinstance(listed, dict) else ():
        rest = dict(given) if isinstance(given, dict) else {}
        kind = rest.pop("type") if rest.get("type") in _TYPES else "object"
        properties[key] = {"type": kind, "description": _told(rest.pop("description", ""), rest)}
    required = [key for key in properties if isinstance(required, list) and key in required]
    del schema["type"]
    return {
        "name": function["name"],
        "description": _told(function["description"], schema),
        "parameters": {"type": "object", "properties": properties, "required": required},
    }


def _described(function: Message) -> Message:
    """The whole schema in the description."""
    told = _told(function["description"], function["parameters"])
    return _flattened(function | {"description": told, "parameters": {"type": "object"}})


def _told(description: object, schema: Message) -> str:
    return f"{description or ''} {as_json(schema) if schema else ''}".strip()
