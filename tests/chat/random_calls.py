"""Random schemas as pydantic, zod and TypeBox write them, valid values, and their spellings."""

import datetime
import enum
import json
import re
from decimal import Decimal
from typing import Annotated, Any, Literal, Optional, Union

import pydantic

from llamaloom.hookspecs import Elements, Keywords, Notation, Tagged

LETTERS = [*"abZ09 _-/\\\"'\n\t{}[],:=<&é中🦙\x7f\x01\u2028", "\\n", "<b", "  "]
KEYS = ["path", "limit", "offset", "-n", "old_string", "größe", "a.b", "type", "A", "$filter", "p"]
FREE_KEYS = ["Content Type", "x/y", "ключ", "@id", "f[0]", "9", "k" * 70, "pat", "paths", "🦙"]
PATTERNS = {
    r"^[a-z]+(-\d{2})?$": ["abc", "z-07"],
    r"é|^\/": ["café", "/usr/\n"],
    r'^[^<]*"$': ['\\🦙\t"', '"'],
    r"(^a+$)|(^b\s.$)": ["aaa", "b\n中"],
}


def text(rng, least=0, most=6):
    """It ends in a letter, so that it cannot be taken for padding or for another value."""
    size = rng.randint(least, most)
    return ("".join(rng.choices(LETTERS, k=size))[: size - 1] + "x") if size else ""


def any_value(rng, depth=2):
    options = [text(rng, 1), rng.randint(-9, 10**20), rng.uniform(-1, 1), True, None]
    if depth:
        options.append([any_value(rng, depth - 1) for _ in range(rng.randint(1, 2))])
        options.append({key: any_value(rng, depth - 1) for key in rng.sample(FREE_KEYS, 2)})
    return rng.choice(options)


class Shape:
    """A type as pydantic's annotation and as the others' JSON Schema, and a maker of its values."""

    def __init__(self, annotation, schema, make):
        self.annotation, self.schema, self.make = annotation, schema, make


def scalar(rng, library):
    low, span = rng.choice([-1200, -3, 0, 1, 17, 10**15]), rng.choice([0, 1, 82, 10**6])
    real, width = rng.choice([-2.5, 0.0, 0.001, 1e-7, 30.25]), rng.choice([0.5, 1.0, 1e22])
    pattern, words = rng.choice(list(PATTERNS)), ["auto", "°F", "a/b", 'say "hi"', "🦙 x"]
    choices = (
        {"anyOf": [{"const": word, "type": "string"} for word in words]}
        if library == "typebox"
        else {"type": "string", "enum": words}
    )
    safe = {"minimum": 1 - 2**53, "maximum": 2**53 - 1} if library == "zod" else {}

    def field(kind, **rules):
        return Annotated[kind, pydantic.Field(**rules)]

    return rng.choice(
        [
            Shape(str, {"type": "string"}, lambda: text(rng)),
            Shape(str, {"type": "string"}, lambda: text(rng, 3, 12)),
            Shape(bool, {"type": "boolean"}, lambda: rng.random() < 0.5),
            Shape(int, {"type": "integer"} | safe, lambda: rng.choice([0, -7, 1500, 2**53 - 1])),
            Shape(float, {"type": "number"}, lambda: rng.choice([0, 2.5, -1e-9, 6.02e23, 1 / 3])),
            Shape(
                field(int, ge=low, lt=low + span + 1),
                {"type": "integer", "minimum": low, "exclusiveMaximum": low + span + 1},
                lambda: rng.choice([low, low + span, rng.randint(low, low + span)]),
            ),
            Shape(
                field(float, gt=real, le=real + width),
                {"type": "number", "exclusiveMinimum": real, "maximum": real + width},
                lambda: real + width * rng.choice([1, 1e-9, rng.random()]),
            ),
            Shape(
                field(str, min_length=2, max_length=5),
                {"type": "string", "minLength": 2, "maxLength": 5},
                lambda: text(rng, 2, 5),
            ),
            Shape(
                field(str, pattern=pattern),
                {"type": "string", "pattern": pattern},
                lambda: rng.choice(PATTERNS[pattern]),
            ),
            Shape(
                enum.Enum("Word", {f"w{n}": w for n, w in enumerate(words)}),
                choices,
                lambda: rng.choice(words),
            ),
            Shape(Literal[0, 20, -3], {"enum": [0, 20, -3]}, lambda: rng.choice([0, 20, -3])),
            Shape(datetime.date, {"type": "string", "format": "date"}, lambda: "2024-02-29"),
            Shape(Any, {}, lambda: any_value(rng)),
        ]
    )


def shape(rng, library, depth):
    if not depth or rng.random() < 0.35:
        return scalar(rng, library)
    one, two = (shape(rng, library, depth - 1) for _ in range(2))
    kind = rng.choice(["object", "object", "array", "tuple", "record", "nullable", "union"])
    if kind == "object":
        return random_object(rng, library, depth - 1)
    if kind == "array":
        least, most = rng.choice([(0, 9), (1, 2), (2, 40)])
        return Shape(
            Annotated[list[one.annotation], pydantic.Field(min_length=least, max_length=most)],
            {"type": "array", "items": one.schema, "minItems": least, "maxItems": most},
            lambda: [one.make() for _ in range(rng.randint(least, 2))],
        )
    if kind == "tuple":
        both = [one.schema, two.schema]
        items = {"items": both, "additionalItems": False}
        return Shape(
            tuple[one.annotation, two.annotation],
            {"type": "array", "minItems": 2}
            | ({"prefixItems": both} if library == "zod" else items),
            lambda: [one.make(), two.make()],
        )
    if kind == "record":
        values = {"propertyNames": {"type": "string"}, "additionalProperties": one.schema}
        values = values if library == "zod" else {"patternProperties": {"^(.*)$": one.schema}}
        return Shape(
            dict[str, one.annotation],
            {"type": "object"} | values,
            lambda: {key: one.make() for key in rng.sample(FREE_KEYS, rng.randrange(3))},
        )
    if kind == "nullable":
        return Shape(
            Optional[one.annotation],  # noqa: UP045
            {"anyOf": [one.schema, {"type": "null"}]},
            lambda: rng.choice([None, one.make()]),
        )
    return Shape(
        Union[one.annotation, str],  # noqa: UP007
        {"anyOf": [one.schema, {"type": "string"}]},
        lambda: rng.choice([one.make(), text(rng, 1)]),
    )


def random_object(rng, library, depth, size=None, *, extra=False):
    members = {
        key: shape(rng, library, depth) for key in rng.sample(KEYS, size or rng.randint(1, 3))
    }
    required = [key for key in members if rng.random() < 0.5]
    fields = {
        f"f{n}": (one.annotation, pydantic.Field(... if key in required else None, alias=key))
        for n, (key, one) in enumerate(members.items())
    }
    schema = {"type": "object", "properties": {key: one.schema for key, one in members.items()}}
    schema |= {"required": required} | ({"additionalProperties": False} if library == "zod" else {})

    def make():
        made = {k: one.make() for k, one in members.items() if k in required or rng.random() < 0.7}
        return made | ({"unlisted": text(rng, 1)} if extra and library != "zod" else {})

    return Shape(pydantic.create_model(f"M{rng.getrandbits(32)}", **fields), schema, make)


def random_tool(rng, *, extra=False):
    """A schema, and a maker of its arguments. With `extra` they have a key that is not listed."""
    library = rng.choice(["pydantic", "zod", "typebox"])
    made = random_object(rng, library, 2, rng.choice([1, 3, 9]), extra=extra)
    return made.annotation.model_json_schema() if library == "pydantic" else made.schema, made.make


class Writer:
    """Writes arguments in a syntax, with a random choice wherever it leaves one."""

    def __init__(self, rng, syntax):
        self.rng, self.syntax = rng, syntax

    def call(self, form, name, arguments):
        call = self.rng.choice(form.calls)
        for word, value in ("@name", name), ("@id", "abcdefgh1"), ("@index", "0"):
            call = call.replace(word, value)
        return form.before + call.replace("@arguments", self.arguments(arguments)) + form.after

    def arguments(self, value):
        if isinstance(self.syntax, Tagged):
            return self.space().join(self.tagged(*member) for member in self.shuffled(value))
        if isinstance(self.syntax, Elements):
            return self.element(value)
        if isinstance(self.syntax, Keywords):
            space = self.space
            parts = [
                f"{k}{space()}={space()}{self.literal(v, 'python')}"
                for k, v in self.shuffled(value)
            ]
            return self.listed(parts, "python")
        return self.literal(value, "notation" if isinstance(self.syntax, Notation) else "json")

    def tagged(self, key, value):
        tags = self.syntax
        if not isinstance(value, str):
            written = self.literal(value, self.rng.choice(["json", "python"]))
        elif tags.verbatim and self.rng.random() < 0.5:
            written = value.join(tags.verbatim)
        else:
            written = value
        bare = written == written.strip() and self.rng.random() < 0.3
        kind = tags.types and (tags.types[0] if isinstance(value, str) else tags.types[-1])
        opener = tags.key.replace("@type", kind or "").replace("@key", key)
        return ("" if bare else tags.padding).join([opener, written, tags.end])

    def element(self, value):
        if not isinstance(value, list | dict):
            return value if isinstance(value, str) else self.literal(value, "json")
        members = self.shuffled(value) if isinstance(value, dict) else [("item", v) for v in value]
        start, end = self.syntax.start, self.syntax.end
        return "".join(
            self.space() + start.replace("@key", k) + self.element(v) + end.replace("@key", k)
            for k, v in members
        )

    def literal(self, value, style):
        if isinstance(value, str):
            return self.string(value, style)
        if isinstance(value, list):
            return f"[{self.listed([self.literal(item, style) for item in value], style)}]"
        if isinstance(value, dict):
            parts = []
            for key, item in self.shuffled(value):
                bare = style == "notation" and self.rng.random() < 0.7
                name = key if bare else self.string(key, style)
                parts.append(f"{name}{self.space()}:{self.space()}{self.literal(item, style)}")
            return f"{{{self.listed(parts, style)}}}"
        if isinstance(value, bool | None):
            return repr(value) if style == "python" else json.dumps(value)
        spellings = [repr(value), f"{Decimal(repr(value)):e}", f"{value:.17E}".replace("+", "")]
        spellings += [f"{value:.3f}", re.sub(r"\.?0*e\+?", "e", f"{value:e}")]
        exact = [
            s for s in spellings if Decimal(s) == Decimal(repr(value)) and json.loads(s) == value
        ]
        return self.rng.choice(exact)

    def listed(self, parts, style):
        trailing = "," if parts and style == "python" and self.rng.random() < 0.2 else ""
        inside = ",".join(f"{self.space()}{part}{self.space()}" for part in parts)
        return inside + trailing if parts else self.space()

    def string(self, value, style):
        if style == "notation":
            return self.syntax.quote + value + self.syntax.quote
        quote, written = self.rng.choice("\"'") if style == "python" else '"', []
        for one in value:
            units = one.encode("utf-16-be").hex()
            escaped = "".join(f"\\u{units[n : n + 4]}" for n in range(0, len(units), 4))
            options = [escaped, escaped.upper().replace("\\U", "\\u")]
            if style == "python":
                options += [f"\\U{ord(one):08x}", one.encode("unicode_escape").decode()]
                options = [f"\\{one}" if option == quote else option for option in options]
            options += ["\\/"] if one == "/" and quote == '"' else []
            usual = f"\\{one}" if one == quote else json.dumps(one, ensure_ascii=False)[1:-1]
            written.append(self.rng.choice(options) if self.rng.random() < 0.3 else usual)
        return quote + "".join(written) + quote

    def shuffled(self, members):
        return self.rng.sample(list(members.items()), len(members))

    def space(self):
        return self.rng.choice(["", "", "", " ", "\n  ", "\r\n\t", "\n" + " " * 24])
