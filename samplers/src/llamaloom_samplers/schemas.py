"""Prepares a JSON Schema for llguidance, and finds the part of it that llguidance refuses."""

import copy
import json
import warnings
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from llamaloom.errors import ConstraintError, LlamaloomWarning, did_you_mean

from .lengths import check_schema
from .stack import with_stack_for

Schema = dict[str, Any]
# With one way to write the space between values, a key and all around it are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
_COMBINED = ("allOf", "anyOf", "oneOf")
_NESTED = (*_COMBINED, "items", "prefixItems", "additionalItems", "additionalProperties")
_LIMITS = "minLength maxLength minItems maxItems minimum maximum pattern required properties enum"
_NOTE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
"""Those that every string has."""
_MOST_DEPTH, _MOST_SUSPECTS = 50, 500


def schema_to_lark(schema: Schema, what: str = "The JSON Schema") -> str:
    schema = copy.deepcopy(schema)
    parts = list(_parts(schema, "#", what))
    # Closing one of the objects that are merged would rule out the others' keys.
    merged = any(
        len(part.get("allOf") or ()) > 1
        or ("properties" in part and part.keys() & {"$ref", *_COMBINED})
        for _, part in parts
        if isinstance(part.get("allOf", []), list)
    )
    for path, part in parts:
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("format") in _NOTE_FORMATS:
            del part["format"]
        if not merged and _may_close(part):
            part.setdefault("additionalProperties", False)
        for key in part:
            if (meant := _misspelt(key)) is not None:
                message = f"{what} has {key!r} at {path}, which has no effect.{meant}"
                warnings.warn(message, LlamaloomWarning, stacklevel=2)
    if not isinstance(own := schema.setdefault("x-guidance", {}), dict) or own.get("lenient"):
        raise ConstraintError(f"{what} needs an object for x-guidance, without `lenient`.")
    schema["x-guidance"] = _LAYOUT | own
    check_schema(schema, what)
    if problem := _problem(schema, what):
        shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        suspects = parts[::-1] if len(parts) <= _MOST_SUSPECTS else []
        faulty = (path for path, part in suspects if _problem(shared | part, what) == problem)
        if "coerce_one_of" in problem:
            problem = "the branches of oneOf may overlap. Use anyOf."
        raise ConstraintError(f"{what} cannot be enforced at {next(faulty, '#')}: {problem}")
    return f"%json {json.dumps(schema)}"


def _parts(schema: object, path: str, what: str) -> Iterator[tuple[str, Schema]]:
    """Each with its JSON pointer, and before those within it."""
    if path.count("/") > 2 * _MOST_DEPTH:
        raise ConstraintError(f"{what} is nested more than {_MOST_DEPTH} deep. Use $ref.")
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from _parts(item, f"{path}/{index}", what)
    elif isinstance(schema, dict):
        yield path, schema
        for key, value in schema.items():
            if key in _NAMED and isinstance(value, dict):
                for name, item in value.items():
                    yield from _parts(item, f"{path}/{key}/{name}", what)
            elif key in _NESTED:
                yield from _parts(value, f"{path}/{key}", what)


def _may_close(part: Schema) -> bool:
    """As in llama.cpp, an object that lists its keys gets no others unless it allows them."""
    keys, required = part.get("properties"), part.get("required", [])
    if not (keys and isinstance(keys, dict) and isinstance(required, list)):
        return False
    return "minProperties" not in part and all(str(name) in keys for name in required)


def _misspelt(key: str) -> str | None:
    if key == "schema":
        return " Give the schema itself, or OpenAI's wrapper as response_format."
    for known in _LIMITS.split():
        if key != known and sorted(key.lower().replace("_", "")) == sorted(known.lower()):
            return did_you_mean(key, [known])
    return None


def _problem(schema: Schema, what: str) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    failed, messages = with_stack_for(
        grammar, what, lambda: LLMatcher.validate_grammar_with_warnings(grammar)
    )
    return messages[0].strip() if failed else ""
