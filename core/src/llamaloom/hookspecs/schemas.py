"""Walks JSON Schemas, for core's tool-call grammars and for samplers that constrain output."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

__all__ = ["ANNOTATION_FORMATS", "Schema", "resolve", "subschemas"]

Schema = dict[str, Any]
ANNOTATION_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
"""The values of `format` that any string satisfies."""
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ITEMS = ("items", "prefixItems", "additionalItems", "additionalProperties")


def subschemas(schema: object, pointer: str = "#") -> Iterator[tuple[str, Schema]]:
    """A schema and those of its members, items, alternatives and definitions, with their pointers.

    Each comes before those within it, and may be changed in place. References are not followed.
    """
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, f"{pointer}/{index}")
    elif isinstance(schema, dict):
        yield pointer, schema
        for key, value in schema.items():
            if key in _BY_NAME and isinstance(value, dict):
                for name, item in value.items():
                    yield from subschemas(item, f"{pointer}/{key}/{name}")
            elif key in (*_ITEMS, "allOf", "anyOf", "oneOf"):
                yield from subschemas(value, f"{pointer}/{key}")


def resolve(reference: str, root: Any) -> Any:
    """What a `$ref` within `root` points to, or None."""
    first, *steps = reference.split("/")
    target = root if first == "#" else None
    for step in steps:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step):
            target = target[int(step)] if int(step) < len(target) else None
        else:
            target = target.get(step) if isinstance(target, dict) else None
    return target
