"""What grammars can enforce of a tool's JSON Schema, and its alternatives for non-JSON calls."""

import copy
import itertools
import json
import operator
import re
from collections.abc import Iterator
from typing import Any

from ..errors import ConstraintError
from ..hookspecs.schemas import Schema, resolve, subschemas

_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|(2[0-4]|1[0-9]|[1-9]|)[0-9])"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "uri": "[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}
"""The regular expression of each string `format` that is enforced."""
IRREGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")
"""Finds a pattern's lookarounds, backreferences and word boundaries."""
# fmt: off
_RULES = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains",
              "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties",
               "minProperties", "maxProperties", "propertyNames", "dependentRequired",
               "dependentSchemas", "dependencies", "unevaluatedProperties"},
    "boolean": set(),
    "null": set(),
}
_BEYOND_GRAMMARS = {
    "uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "propertyNames",
    "minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies",
    "unevaluatedProperties", "not", "if", "then", "else",
}
# fmt: on
_RULES["integer"] = _RULES["number"]
_LOGIC = {"type", "const", "enum", "$ref", "anyOf", "oneOf", "allOf", "not", "if"}
_KEYWORDS = _LOGIC.union(*_RULES.values())
_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_BOUNDS = {"minimum": operator.ge, "maximum": operator.le, "minLength": operator.ge}
_BOUNDS |= {
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
    "maxLength": operator.le,
}
_MAX_DEPTH = 32
MAX_VISITS = 200_000
"""The limit on visits to the parts of a chat's tool schemas, which references can multiply."""


def ways(
    schema: Any, root: Schema, visits: Iterator[int] | None = None, depth: int = 0
) -> list[Schema]:
    """A schema's alternatives. Each has a `const`, or one `type` and only the keywords for that.

    Calls that are given the same `visits` share that limit on their work.
    """
    visits = visits or iter(range(MAX_VISITS))
    size = len(schema) + len(schema.get("enum", ())) if isinstance(schema, dict) else 0
    if next(itertools.islice(visits, size, None), None) is None:
        raise ConstraintError("it has too many alternatives")
    if schema is False:
        return []
    if not isinstance(schema, dict | bool) or depth > _MAX_DEPTH:
        raise ConstraintError(f"{schema!r:.40} is no schema, or refers to nothing but itself")
    own = {} if isinstance(schema, bool) else {k: v for k, v in schema.items() if k in _KEYWORDS}
    options = None
    if "$ref" in own:
        if (target := resolve(str(reference := own.pop("$ref")), root)) is None:
            raise ConstraintError(f"the reference {reference!r:.60} leads nowhere")
        options = [target]
    elif choice := next((key for key in ("anyOf", "oneOf") if key in own), None):
        options = own.pop(choice)
    elif len(own.get("allOf", ())) == 1:
        options = own.pop("allOf")
    if options is not None:
        return [w for one in options for w in ways(_merged(own, one), root, visits, depth + 1)]
    refuse_others(own, allowed=_KEYWORDS - {"allOf", "not", "if"})
    kinds = own.get("type", [kind for kind in _RULES if kind != "integer"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if unknown := [kind for kind in kinds if kind not in _RULES]:
        raise ConstraintError(f"{unknown[0]!r} is no type")
    typed = [{"type": kind} | {k: v for k, v in own.items() if k in _RULES[kind]} for kind in kinds]
    if "const" in own or "enum" in own:
        values = own.get("enum", [own.get("const")])
        return [{"const": v} for v in values if any(_within(v, way) for way in typed)]
    return typed


def refuse_others(way: Schema, *, allowed: set[str]) -> None:
    if others := [key for key, value in way.items() if key not in allowed and value is not False]:
        raise ConstraintError(f"{others[0]} cannot be enforced in this model's form of calls")


def member(schema: Schema, key: str) -> Any:
    """The schema of a key of a tool's arguments."""
    [way, *_] = ways(schema, schema)
    return way.get("properties", {}).get(key, way.get("additionalProperties") or True)


def is_text(way: Schema) -> bool:
    return way.get("type") == "string" or isinstance(way.get("const"), str)


def surely_fits(value: Any, way: Schema) -> bool:
    """Whether a value satisfies an alternative. False also where that is too hard to tell."""
    if "const" in way:
        return type(value) is type(way["const"]) and bool(value == way["const"])
    if not _within(value, way):
        return False
    rules = {k: v for k, v in way.items() if k not in ("type", *_BOUNDS) and v not in (True, {})}
    if rules.keys() == {"items"} and isinstance(items := rules["items"], dict):
        plain = {key: rule for key, rule in items.items() if key in _KEYWORDS}
        return all(surely_fits(item, plain) for item in value)
    return not rules


def _within(value: Any, way: Schema) -> bool:
    """Whether it has the type and keeps the bounds."""
    kind = "string" if isinstance(value, str) else _TYPES.get(type(value), "null")
    if way.get("type") not in (kind, "number" if kind == "integer" else kind):
        return False
    size = len(value) if isinstance(value, str) else value
    return all(keeps(size, way[key]) for key, keeps in _BOUNDS.items() if key in way)


def standing_alone(part: Schema, root: Schema) -> Schema:
    """A part of a schema, with the whole among its definitions if it refers to that."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        new = {key: moved(item) for key, item in value.items()}
        if isinstance(reference := new.get("$ref"), str):
            new["$ref"] = re.sub("^#", "#/$defs/whole", reference)
        return new

    alone: Schema = moved(part)
    return alone if alone == part else alone | {"$defs": {"whole": moved(root)}}


def relaxed(schema: Any) -> Any:
    """A copy whose unenforceable rules are moved into the descriptions, for the model to read."""
    schema = copy.deepcopy(schema)
    for _, part in subschemas(schema):
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        if removed := {key: part.pop(key) for key in list(part) if not _enforceable(key, part)}:
            rules = json.dumps(removed, ensure_ascii=False)
            part["description"] = f"{part.get('description', '')} {rules}".strip()
    return schema


def _enforceable(key: str, schema: Schema) -> bool:
    if key == "format":
        return str(schema[key]) in FORMATS
    if key == "pattern":
        return not IRREGULAR.search(str(schema[key]))
    return key not in _BEYOND_GRAMMARS


def _merged(own: Schema, option: Any) -> Any:
    if not own or not isinstance(option, dict):
        return own if option is True else option
    if both := [key for key in own if option.get(key, own[key]) != own[key]]:
        raise ConstraintError(f"{both[0]} is given twice, which this model's form cannot enforce")
    return own | option
