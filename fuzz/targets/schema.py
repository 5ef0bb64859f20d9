"""JSON Schemas, for an answer or for a tool. What they allow must pass `jsonschema`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import pydantic

from llamaloom.chat.grammar import reply_frame
from llamaloom.chat.markers import ReplySyntax
from llamaloom.chat.messages import read_tools
from llamaloom.chat.output_parser import OutputParser
from llamaloom.plugins import installed_plugins

from ._chats import SCHEMA, answer
from ._values import edited

MAX_BYTES = 26
_FORMATS = [None, "hermes", "qwen3-coder", "glm", "gemma4"]
_KEYS = """type const enum $ref anyOf oneOf allOf not if properties required additionalProperties
patternProperties minProperties maxProperties propertyNames items prefixItems minItems maxItems
uniqueItems minLength maxLength pattern format minimum maximum exclusiveMinimum exclusiveMaximum
multipleOf $defs $schema $id x-guidance n s a a/b"""
_VALUES: list[Any] = [
    *("string", "integer", "number", "array", "object", "null", "boolean", "date", "^a|b$", "("),
    *("#", "#/$defs/d", "#/properties/u", "http://json-schema.org/draft-04/schema#", 2**53 + 1),
    *(["s"], ["n", "a"], ["string", "null"], [{}], [{"type": "integer"}, {"const": "1"}], [False]),
    *({"type": "string"}, {"type": "array"}, {"a": {}}, {"$ref": "#"}, {"const": {"a b": [1]}}),
]


def seeds(folder: Path) -> Iterator[bytes]:
    return (bytes([form, start]) for form in range(len(_FORMATS)) for start in range(2))


def run(data: bytes, folder: Path) -> None:
    form, start = data[:2].ljust(2)
    sound = SCHEMA if start % 2 else {"properties": {"s": {}}, "required": ["s"]}
    schema = edited(sound, data[2:], _KEYS.split(), _VALUES)
    try:
        name = _FORMATS[form % len(_FORMATS)]
        text = _arguments(name, schema, data) if name else answer(data, json_schema=schema)
    except pydantic.ValidationError:  # A request turns it into an InputError.
        return
    if text is None:
        return
    value, judge = json.loads(text), jsonschema.Draft202012Validator
    # Keys may come twice, and numbers round.
    loose = ("multipleOf", 'Properties": 2', "$schema", "$id")
    if judge(judge.META_SCHEMA).is_valid(schema) and not any(
        k in json.dumps(schema) for k in loose
    ):
        try:
            fault = next(judge(schema).iter_errors(value), None)
        except Exception:  # Such as for a reference to itself.
            return
        assert not fault, (name, schema, text, fault.message)


def _arguments(name: str, schema: Any, data: bytes) -> str | None:
    tools = {"f": read_tools([{"name": "f", "parameters": schema}])["f"]["function"]["parameters"]}
    form = installed_plugins().chat_formats.load(name)
    syntax = ReplySyntax(form, tools, frozenset(tools), required=True, parallel=False)
    text = answer(data, reply_frame(syntax, {}, ""))
    if text is None:
        return None
    events = OutputParser(syntax, inline=False, constrained=False).push(text, final=True)
    return "".join(part for kind, part in events if kind == "arguments")
