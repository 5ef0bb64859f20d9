"""Prepares a JSON Schema for llguidance, and finds the part of it that llguidance refuses."""

import math
import warnings
from typing import Any

from llamaloom.errors import ConstraintError, LlamaloomWarning, did_you_mean
from llamaloom.hookspecs.schemas import ANNOTATION_FORMATS, Schema, subschemas

from .lengths import check_schema
from .parser_pool import Grammar

# With one way to write the space between values, a key and all around it are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Or else llguidance allows \u for control characters only, and turns \u00e9 into \u007f.
_ESCAPES = {"json_allow_general_unicode_escapes": True}
_COMBINED = ("allOf", "anyOf", "oneOf")
_KNOWN = "minLength maxLength minItems maxItems minimum maximum pattern required properties enum"
_BY_LETTERS = {"".join(sorted(known.lower())): known for known in _KNOWN.split()}
_MAX_DEPTH, _MAX_SUSPECTS = 50, 500
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a double, and then as a 64-bit integer.


def prepare_schema(schema: Schema, what: str) -> Schema:
    """A copy of the schema, in the form that llguidance is given."""
    schema = dict(_copied(schema, what))
    parts = list(subschemas(schema))
    # Closing one of the objects that are merged would rule out the others' keys.
    merged = any(
        len(part.get("allOf") or ()) > 1
        or ("properties" in part and part.keys() & {"$ref", *_COMBINED})
        for _, part in parts
        if isinstance(part.get("allOf", []), list)
    )
    for path, part in parts:
        _drop_notes(part)
        _fit_numbers(part, f"{what} cannot be enforced at {path}")
        if not merged and _may_close(part):
            part.setdefault("additionalProperties", False)
        for key in part:
            if (meant := _misspelt(key)) is not None:
                message = f"{what} has {key!r} at {path}, which has no effect.{meant}"
                warnings.warn(message, LlamaloomWarning, stacklevel=2)
    if not isinstance(own := schema.setdefault("x-guidance", {}), dict) or own.get("lenient"):
        raise ConstraintError(f"{what} needs an object for x-guidance, without `lenient`.")
    schema["x-guidance"] = _LAYOUT | _ESCAPES | own
    check_schema(schema, what)
    return schema


def explain_fault(schema: Schema, what: str, grammar: Grammar) -> None:
    """Raise if llguidance refuses a prepared schema, with the part that it refuses."""
    if not (fault := grammar.ask("faulty_schema", [schema])):
        return
    problem = fault[1]
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    parts = list(subschemas(schema))
    suspects = parts[::-1] if len(parts) <= _MAX_SUSPECTS else []
    found = grammar.ask("faulty_schema", [shared | part for _, part in suspects], problem)
    if "coerce_one_of" in problem:
        problem = "the branches of oneOf may overlap. Use anyOf."
    where = suspects[found[0]][0] if found else "#"
    raise ConstraintError(f"{what} cannot be enforced at {where}: {problem}")


def _copied(value: Any, what: str, depth: int = 0) -> Any:
    if depth > 2 * _MAX_DEPTH:
        raise ConstraintError(f"{what} is nested more than {_MAX_DEPTH} deep. Use $ref.")
    if isinstance(value, dict):
        return {key: _copied(item, what, depth + 1) for key, item in value.items()}
    return [_copied(item, what, depth + 1) for item in value] if isinstance(value, list) else value


def _drop_notes(part: Schema) -> None:
    """Keywords that rule nothing out, but which llguidance would refuse."""
    # It would also ignore the keywords that are newer than the draft which this names.
    part.pop("$schema", None)
    if part.get("uniqueItems") is False:
        del part["uniqueItems"]
    if part.get("format") in ANNOTATION_FORMATS:
        del part["format"]
    if part.get("propertyNames") in (True, {}, {"type": "string"}):
        del part["propertyNames"]


def _fit_numbers(part: Schema, where: str) -> None:
    """A bound that llguidance cannot hold moves inwards. Such a constant would come out wrong."""
    for key, sign in (
        ("maximum", 1),
        ("exclusiveMaximum", 1),
        ("minimum", -1),
        ("exclusiveMinimum", -1),
    ):
        if isinstance(bound := part.get(key), int | float) and abs(bound) > 2**53:
            near = float(max(min(sign * bound, _LARGEST), -1e308))
            part[key] = sign * (math.nextafter(near, -math.inf) if near > sign * bound else near)
    values = [part.get("const"), part.get("enum")]
    for value in values:
        if isinstance(value, list | dict):
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and (abs(value) > _LARGEST or float(value) != value):
            raise ConstraintError(f"{where}: {value!r:.40} has too many digits. Make it a string.")


def _may_close(part: Schema) -> bool:
    """As in llama.cpp, an object that lists its keys gets no others unless it allows them."""
    keys, required = part.get("properties"), part.get("required", [])
    if not (keys and isinstance(keys, dict) and isinstance(required, list)):
        return False
    return "minProperties" not in part and all(str(name) in keys for name in required)


def _misspelt(key: str) -> str | None:
    if key == "schema":
        return " Give the schema itself, or OpenAI's wrapper as response_format."
    known = _BY_LETTERS.get("".join(sorted(key[:40].lower().replace("_", ""))), key)
    return None if known == key else did_you_mean(key, [known])
