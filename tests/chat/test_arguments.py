"""A valid call passes the grammar token by token and is read back equal, in every spelling."""

import functools
import json
import random
import re
import sys
import warnings

import jsonschema
import numpy as np
import pytest

from llamaloom.chat.grammar import reply_frame
from llamaloom.chat.markers import ReplySyntax
from llamaloom.chat.output_parser import OutputParser
from llamaloom.errors import ConstraintError, LlamaloomWarning
from llamaloom.hookspecs import ChatFormat, Elements, Keywords, Tagged
from llamaloom.plugins import installed_plugins
from llamaloom_samplers import parser_pool, parser_process
from tests.chat.random_calls import Writer, random_tool
from tests.samplers.helpers import Walk
from tests.tokenizers_.helpers import decode, small_bpe


def made(calls, arguments, **more):
    return type("Format", (ChatFormat,), {"calls": (calls,), "arguments": arguments} | more)


FORMATS = {
    name: installed_plugins().chat_formats.load(name)
    for name in ("hermes", "qwen3-coder", "glm", "gemma4")
}
FORMATS |= {
    "keywords": made("@name(@arguments)", Keywords(), before="<|calls|>[", between=", ", after="]"),
    "typed tags": made(
        '<｜D｜invoke name="@name">\n@arguments\n</｜D｜invoke>',
        Tagged(
            '<｜D｜parameter name="@key" string="@type">',
            "</｜D｜parameter>",
            types=("true", "false"),
        ),
    ),
    "verbatim": made(
        '<function name="@name">@arguments</function>',
        Tagged('<param name="@key">', "</param>", verbatim=("<![CDATA[", "]]>")),
    ),
    "elements": made(
        '<|m|><invoke name="@name">@arguments<|m|></invoke>',
        Elements("<|m|><@key>", "<|m|></@key>"),
    ),
}
SYNTAXES = list(FORMATS)
FORMATS |= {
    name: installed_plugins().chat_formats.load(name)
    for name in installed_plugins().chat_formats.names
}
CONTROL = re.compile(r"｜D｜|<[|｜][^<>]*>|<\w+\|>|\[[A-Z_]{4,}\]|</?(?:tool_call|arg_\w+)>")
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


@functools.cache
def vocabulary(marks):
    merges = ['" ,', '" :', '{ "', "\\ u", "< /", "0 0", "Ġ Ġ", '" }', "Ċ <", "[ ]", "> Ċ"]
    tokenizer = small_bpe(merges=merges, control=["</s>", *marks], eos_token_id=256 + 12)
    tokenizer.end_tokens = frozenset([256 + 12])
    encode = functools.partial(parser_pool._encode, tokenizer)
    return tokenizer, parser_process.make_trie(*parser_pool._vocabulary(tokenizer), encode)


class Calls:
    """The grammar and the parser for some tools, with llguidance in this process."""

    def __init__(self, name, tools, *, strict=False, control=True, required=False):
        self.form = FORMATS[name]
        names = frozenset(tools if strict else ())
        self.syntax = ReplySyntax(self.form, tools, names, required=required, parallel=not required)
        marks = sorted(set(CONTROL.findall(" ".join(self.syntax.patterns())))) if control else []
        self.tokenizer, trie = vocabulary(tuple(marks))
        controls = {mark: self.tokenizer.encode(mark, special=True)[0] for mark in marks}
        self.frame = reply_frame(self.syntax, controls, "")
        with warnings.catch_warnings(record=True) as self.warned:
            warnings.simplefilter("always")
            self.parser = parser_process.Parser(trie, self.frame.grammar(False))
        assert not self.parser.problem()

    def allowed(self, tokens):
        bits, _ = self.parser.follow(0, tokens, "mask")
        return np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")

    def denied(self, text):
        """The text up to the first token that is denied. It is empty if all may come, and end."""
        self.parser.forget([0])
        tokens = [*self.tokenizer.encode(text, special=True), *self.tokenizer.end_tokens]
        for index, token in enumerate(tokens):
            if not self.allowed(tokens[max(index - 1, 0) : index])[token]:
                return decode(self.tokenizer, tokens[: index + 1])
        return b""

    def read(self, chunks):
        parser = OutputParser(self.syntax, inline=False, constrained=False)
        events = [event for chunk in chunks for event in parser.push(chunk)]
        events += parser.push("", final=True)
        assert not any(event[0] == "content" for event in events), events
        return json.loads("".join(event[1] for event in events if event[0] == "arguments"))

    def written(self, arguments, seed=0):
        return Writer(random.Random(seed), self.form.arguments).call(self.form, "f", arguments)

    def keeps(self, text, arguments):
        assert not (denied := self.denied(text)), denied[-100:]
        assert self.read([text]) == self.read(text) == arguments, text

    def wander(self, rng):
        """A random reply that mostly closes what it opens, or None if it does not end soon."""
        pieces = [
            self.tokenizer.piece(t, special=True)
            for t in range(len(self.tokenizer.vocabulary.tokens))
        ]
        weights = np.array(
            [30.0 if p in b"\"'}]),:0-.e\\u" else 3.0 if p.isalnum() else 0.1 for p in pieces]
        )
        weights[256:] = 20
        closers = [one for one in self.syntax.patterns() if one.startswith("</") or one == '<|"|>']
        closers += ["<|m|></"] * isinstance(self.form.arguments, Elements)
        self.parser.forget([0])
        tokens, due = [], []
        while len(tokens) < 1500:
            allowed = self.allowed(tokens[-1:])[: len(pieces)]
            if not due and closers and rng.random() < 0.2:
                due = self.tokenizer.encode(rng.choice(closers), special=True)
            due = due if due and allowed[due[0]] else []
            odds = np.cumsum(weights * allowed)
            token = due.pop(0) if due else int(odds.searchsorted(rng.random() * odds[-1], "right"))
            if token in self.tokenizer.end_tokens:
                return b"".join(pieces[token] for token in tokens).decode()
            tokens.append(token)
        return None


def validator(schema):
    """TypeBox writes tuples as draft 7 does."""
    old = '"additionalItems"' in json.dumps(schema)
    return (jsonschema.Draft7Validator if old else jsonschema.Draft202012Validator)(schema)


def has_empty(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(item in ([], {}) or has_empty(item) for item in inner)


@pytest.mark.parametrize("name", FORMATS)
def test_every_spelling_of_a_valid_call_is_allowed_and_read_back_equal(name):
    for seed in range(6 if name in SYNTAXES else 2):
        rng, strict = random.Random(f"{name}{seed}"), seed % 3 == 0
        schema, make = random_tool(rng, extra=seed % 3 == 1)
        calls = Calls(name, {"f": schema, "f2": {}}, strict=strict, control=seed % 2 == 0)
        assert not calls.warned
        for _ in range(3):
            validator(schema).validate(arguments := make())
            # An empty element is the same text for "", [] and {}.
            if not (name == "elements" and has_empty(arguments)):
                calls.keeps(calls.written(arguments, rng.random()), arguments)


@pytest.mark.parametrize("name", SYNTAXES)
def test_whatever_the_grammar_allows_of_a_strict_tool_is_valid(name):
    ended = 0
    for seed in range(8):
        rng = random.Random(f"strict{name}{seed}")
        schema, _ = random_tool(rng)
        calls = Calls(name, {"f": schema}, strict=True, control=seed % 2 == 0, required=True)
        for _ in range(3):
            if text := calls.wander(rng):
                assert validator(schema).is_valid(calls.read([text])), text
                ended += 1
    assert ended >= 8


def one(schema):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"]}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "hermes",
            '{"path": "a", "limit": 5, "offset": 9}',
            {"path": "a", "limit": 5, "offset": 9},
        ),
        ("hermes", r'{"path": "caf\u00e9 \ud83e\udd99\/"}', {"path": "café 🦙/"}),
        ("qwen3-coder", '<parameter=steps>\n[\n  "a"\n]\n</parameter>', {"steps": ["a"]}),
        (
            "qwen3-coder",
            '<parameter=steps>["</parameter>"]</parameter>',
            {"steps": ["</parameter>"]},
        ),
        ("qwen3-coder", '<parameter=page>\n{"id": 1}\n</parameter>', {"page": {"id": 1}}),
        ("qwen3-coder", '<parameter=page>\n{"id": "1"}\n</parameter>', {"page": '{"id": "1"}'}),
        ("qwen3-coder", "<parameter=path>\n\n[1]\n\n</parameter>", {"path": "\n[1]\n"}),
        (
            "keywords",
            r"path='it's C:\dir, print('a')', limit=5",
            {"path": r"it's C:\dir, print('a')", "limit": 5},
        ),
        ("keywords", 'path="""a", b="\n"""', {"path": 'a", b="\n'}),
        ("elements", "<|m|><steps><|m|></steps><|m|><path><|m|></path>", {"steps": [], "path": ""}),
    ],
)
def test_arguments_as_models_write_them(name, text, expected):
    page = {"anyOf": [{"type": "object", "properties": {"id": INTEGER}, "required": ["id"]}, TEXT]}
    properties = {"path": TEXT, "offset": INTEGER, "limit": INTEGER, "page": page}
    calls = Calls(name, {"f": {"properties": properties | {"steps": {"type": "array"}}}})
    call = calls.form.calls[0].replace("@name", "f").replace("@arguments", text)
    calls.keeps(calls.form.before + call + calls.form.after, expected)


NODE = {"$id": "T0", "type": "object", "properties": {"n": INTEGER, "next": {"$ref": "T0"}}}
TWO = {"type": "object", "properties": {"a": TEXT, "b": TEXT}}
EXACT = [
    (one(TEXT | {"pattern": r"^[^[\]]+$"}), "a{", "a]"),
    (one(TEXT | {"pattern": "^{.*}$"}), "{é}", "{"),
    (one(TEXT | {"pattern": r"^[^\0]*$"}), "0\n1", "\0"),
    (one(TEXT | {"pattern": "(^a+$)|(^b+$)"}), "bb", "ab"),
    (one(TEXT | {"pattern": r"^\p{Lu}(?<rest>\S*?)$"}), "Éa", "éa"),
    (one(INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}), 2**63 - 1, 2**63),
    (
        one({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}),
        1e300,
        "a",
    ),
    (one(TEXT | {"minLength": 1, "maxLength": 2**53 - 1}), "a", ""),
    (one({"type": "array", "maxItems": 90_000, "items": INTEGER}), [1, 2, 3], ["a"]),
    (one({"const": {"a b": [1, None]}}), {"a b": [1, None]}, {"a b": [1]}),
    (one({"type": "integer", "nullable": True, "minimum": None}), None, "a"),
    (one({"anyOf": [{"not": {}}, INTEGER]}), 1, "a"),
    (
        one({"allOf": [TWO, {"properties": {"c": INTEGER}, "required": ["c"]}]}),
        {"c": 1, "a": "x"},
        {"a": "x"},
    ),
    (one({"oneOf": [one({"const": 1}), one({"const": 2})]}), {"v": 2}, {"v": 3}),
    (one(NODE), {"next": {"next": {"n": 1}}}, {"next": {"next": {"n": "a"}}}),
    (one({"type": "object", "propertyNames": {"pattern": "^x"}}), {"xy": 1}, {"y": 1}),
    (one({"type": "object", "minProperties": 1, "maxProperties": 1}), {"a": 1}, {"a": 1, "b": 2}),
    (one(TWO | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}), {"b": "x"}, {}),
    (
        one({"properties": {"a": TEXT | {"enum": []}, "b": TEXT}, "type": "object"}),
        {"b": "x"},
        {"a": "x"},
    ),
]
LOOSE = [
    (one(TEXT | {"pattern": r"^(?!\.)(a)\1\b"}), "aa"),
    (one(TEXT | {"pattern": "(["}), "a"),
    (one(TEXT | {"minLength": 10**9}), "a"),
    (one({"type": "array", "uniqueItems": True, "contains": INTEGER}), [1, "a"]),
    (one({"not": INTEGER}), "a"),
    (one({"$ref": "https://example.com/schema"}), [1]),
    (one({"$ref": "#/properties/v"}), 1),
    (one({"type": "str", "required": True}), "a"),
    (one({"enum": ["\ud800", "a"]}), "a"),
    (one(False), 1),
    (one(TEXT) | {"allOf": [{"if": one({"const": "x"}), "then": {"required": ["a"]}}]}, "y"),
    (
        one(TEXT)
        | {"allOf": [{"anyOf": [{"required": ["v"]}, {"required": [f"k{n}"]}]} for n in range(40)]},
        "y",
    ),
]


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "gemma4"])
@pytest.mark.parametrize("strict", [False, True])
def test_schemas_that_are_hard_to_enforce(name, strict):
    for schema, valid, invalid in EXACT:
        calls = Calls(name, {"f": schema}, strict=strict)
        calls.keeps(calls.written({"v": valid}), {"v": valid})
        assert calls.denied(calls.written({"v": invalid})) and not calls.warned, schema


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder"])
def test_a_rule_that_cannot_be_enforced_refuses_only_a_strict_tool(name):
    for schema, value in LOOSE:
        calls = Calls(name, {"f": schema})
        calls.keeps(calls.written({"v": value}), {"v": value})
        assert "are not enforced" in str(calls.warned[0].message), schema
        with pytest.raises(ConstraintError, match="tool 'f' cannot be enforced at #"):
            Calls(name, {"f": schema}, strict=True)


@pytest.mark.parametrize("name", ["hermes", "qwen3-coder", "elements"])
def test_alternatives_for_the_arguments_as_a_whole(name):
    calls = Calls(
        name, {"f": {"type": "object", "oneOf": [one(INTEGER), TWO | {"required": ["a"]}]}}
    )
    for arguments in {"v": 1}, {"b": "2", "a": "1"}:
        calls.keeps(calls.written(arguments), arguments)
    assert calls.denied(calls.written({"b": "2"}))


def test_a_strict_tool_has_formats_and_multiples():
    for rule, valid, invalid in [
        (TEXT | {"format": "ipv6"}, "fe80::1:2", "1::2::3"),
        (TEXT | {"format": "duration"}, "P1DT2M", "PT"),
        (TEXT | {"allOf": [{"pattern": "^a"}, {"pattern": "b$"}], "maxLength": 99}, "a-b", "a-"),
        (INTEGER | {"multipleOf": 3, "exclusiveMinimum": 0}, 12, 10),
    ]:
        calls = Calls("hermes", {"f": one(rule)}, strict=True)
        call = calls.form.calls[0].replace("@name", "f")
        texts = [call.replace("@arguments", json.dumps({"v": v})) for v in (valid, invalid)]
        assert [bool(calls.denied(text)) for text in texts] == [False, True], rule


def test_a_number_is_allowed_exactly_if_it_keeps_its_bounds():
    rng = random.Random(0)

    def number():
        return float(f"{rng.randint(-120, 120)}e{rng.randint(-4, 2)}")

    for _ in range(25):
        low, high = sorted([number(), number()])
        keys = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schema = one({"type": rng.choice(["number", "integer"]), keys[0]: low, keys[1]: high + 2})
        calls = Calls("glm", {"f": schema}, strict=True)
        for value in low, high + 2, 0, round(low), round(high + 2), *(number() for _ in range(5)):
            text = calls.written({"v": value}, rng.random())
            assert validator(schema).is_valid({"v": value}) != bool(calls.denied(text)), (
                schema,
                text,
            )


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_cannot_repeat_itself_or_leave_a_required_key_out(strict):
    keys = [f"k{n}" for n in range(60)]
    schema = {"properties": dict.fromkeys([*keys, "z"], INTEGER), "required": keys}
    calls = Calls("hermes", {"f": schema}, strict=strict)

    def allowed(*given, value="1"):
        members = ", ".join(f'"{key}": {value}' for key in given)
        call = calls.form.calls[0].replace("@name", "f")
        return not calls.denied(call.replace("@arguments", f"{{{members}}}"))

    assert allowed("z", *keys[48:], *keys[47::-1])
    assert not allowed(*keys[1:]) and not allowed(*keys, "k0")
    assert allowed(*keys[:-1]) == allowed(*keys[::-1]) == allowed(*keys, "y") == (not strict)
    assert not allowed(*keys, *["y"] * 17)
    assert not allowed(*keys, value=" " * 200 + "1") and not allowed(*keys, value="1" * 200)


def test_tools_that_llguidance_gives_up_on_are_still_called(monkeypatch):
    monkeypatch.setattr(parser_pool, "_MAX_RULES", 200)
    wide = {"properties": {f"k{n}": INTEGER for n in range(200)}}
    syntax = ReplySyntax(FORMATS["hermes"], {"f": wide, "g": one(INTEGER)}, frozenset("g"))
    with pytest.warns(LlamaloomWarning, match="too complex"):
        walk = Walk(vocabulary(())[0], frame=reply_frame(syntax, {}, ""))
    call = '<tool_call>{{"name": "{}", "arguments": {{"k0": "a"}}}}</tool_call>'
    assert [walk.accepts(call.format(name)) for name in "fgh"] == [True, False, False]


def test_an_answer_under_a_json_schema_keeps_its_escapes():
    walk = Walk(vocabulary(())[0], json_schema={"type": "object", "additionalProperties": TEXT})
    assert walk.accepts(json.dumps({"größe": "café 🦙"}))
