"""A valid call passes the grammar token by token and is read back equal, in every spelling."""

import functools
import json
import random
import re
import warnings

import jsonschema
import numpy as np
import pytest

from llamaloom.chat.grammar import reply_frame
from llamaloom.chat.markers import ReplySyntax
from llamaloom.chat.output_parser import OutputParser
from llamaloom.hookspecs import ChatFormat, Elements, Keywords, Tagged
from llamaloom.plugins import installed_plugins
from llamaloom_samplers import parser_pool, parser_process
from tests.chat.random_calls import Writer, random_tool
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
    for seed in range(12 if name in SYNTAXES else 2):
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
