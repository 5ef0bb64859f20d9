"""The options that hold an answer to a grammar, a schema, a pattern or some choices."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field, PrivateAttr, field_validator, model_validator

from llamaloom.errors import ConstraintError
from llamaloom.hookspecs import Sampler, SamplerContext, Stage

from .choosing import Chooser, choices_to_lark, usual_tokens
from .lengths import MAX_SOURCE

_Start = Callable[[SamplerContext], Stage]
_MAX_FRAMED_TOKENS = 10_000  # Each takes a symbol of llguidance's, of which there are 65,535.
_NAMES = {"json_schema": "JSON Schema", "regex": "regular expression", "choices": "list of choices"}
_LARK = re.compile(r"(?:\s|(?:#|//).*\n)*(%llguidance\b|start\s*:(?!:=))")
# llguidance's matcher ignores the first, and the second would have to take tokens back.
_UNHEEDED = re.compile(
    r'(?m)^[ \t]*[\w-]+\[(?:[^\]\n]*,)?[ \t]*(temperature|stop(?![ \t]*=[ \t]*""))\b'
)


class Constraint(Sampler):
    order = 190
    always = True

    grammar: str | None = Field(
        default=None,
        description="Hold the answer to a grammar in GBNF, or in llguidance's Lark",
        json_schema_extra={"file_flags": ["--grammar-file"], "metavar": "GBNF"},
    )
    json_schema: dict[str, Any] | None = Field(
        default=None,
        description="Hold the answer to a JSON Schema; {} is any JSON",
        json_schema_extra={
            "flags": ["-j"],
            "file_flags": ["-jf", "--json-schema-file"],
            "metavar": "JSON",
        },
    )
    regex: str | None = Field(
        default=None,
        description="Hold the whole answer to a regular expression",
        json_schema_extra={"metavar": "PATTERN"},
    )
    choices: list[str] | None = Field(
        default=None,
        min_length=1,
        description="The answer is one of these texts",
        json_schema_extra={"flags": ["--choice"]},
    )

    _latest: tuple[object, _Start] | None = PrivateAttr(None)

    @field_validator("grammar")
    @classmethod
    def _empty_is_none(cls, text: str | None) -> str | None:
        return text or None  # llama.cpp's clients send that for no grammar.

    @field_validator("regex", mode="before")
    @classmethod
    def _read_pattern(cls, value: Any) -> Any:
        if not isinstance(value, re.Pattern):
            return value
        letters = {"i": re.IGNORECASE, "s": re.DOTALL, "m": re.MULTILINE, "x": re.VERBOSE}
        flags = "".join(letter for letter, flag in letters.items() if value.flags & flag)
        return f"(?{flags}){value.pattern}" if flags else value.pattern

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_schema(cls, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, BaseModel):
            return value.model_json_schema()
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            value = json.loads(text)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"should be a schema or a pydantic class: {error}") from None
        _check_size(len(text))
        return {} if value is True else value

    @field_validator("grammar", "regex", "choices")
    @classmethod
    def _within_limit(cls, value: str | list[str] | None) -> str | list[str] | None:
        _check_size(
            sum(map(len, value)) + len(value) if isinstance(value, list) else len(value or "")
        )
        return value

    @model_validator(mode="after")
    def _one_at_most(self) -> "Constraint":
        if len(given := [name for name, value in self if value is not None]) > 1:
            raise ValueError(f"{' and '.join(given)} cannot both hold. Give one")
        return self

    def start(self, context: SamplerContext) -> Stage | None:
        kind = next((name for name, value in self if value is not None), None)
        if not (kind or (context.frame and context.frame.needed)):
            return None
        # All the answers of a call share the work, and a prompt's answers share its frame.
        key = context.tokenizer, context.frame
        if not (self._latest and self._latest[0] == key):
            self._latest = key, self._prepare(kind, context)
        return self._latest[1](context)

    def _prepare(self, kind: str | None, context: SamplerContext) -> _Start:
        from .compiling import compile_matcher  # Most answers need none of it.
        from .schemas import prepare_schema

        frame = context.frame.grammar(bool(kind)) if context.frame else None
        begun, answer = context.frame.begun if context.frame else "", None
        rests = [one[len(begun) :] for one in self.choices or () if one.startswith(begun)]
        if rests and (tokens := usual_tokens(rests, context.tokenizer)):
            if not frame:
                return functools.partial(Chooser, choices=sorted(tokens))
            if sum(map(len, tokens)) <= _MAX_FRAMED_TOKENS:
                answer = choices_to_lark(begun, rests, tokens)
        what, schema = f"The {_NAMES.get(kind or '', kind)}", None
        if self.json_schema is not None:
            schema = prepare_schema(self.json_schema, what)
            answer = f"start: %json {json.dumps(schema)}"
        elif kind and not answer:
            answer = self._lark(context)
        return compile_matcher(context, answer, what, frame, schema)

    def _lark(self, context: SamplerContext) -> str:
        if self.grammar is not None:
            from .gbnf import gbnf_to_lark

            text = self.grammar.removeprefix("\ufeff")
            if not _LARK.match(text):
                return gbnf_to_lark(text, context.tokenizer)
            if found := _UNHEEDED.search(text):
                instead = "suffix or lazy" if found[1] == "stop" else "the request's own option"
                raise ConstraintError(f"A rule's {found[1]} cannot be enforced. Use {instead}.")
            return text
        if self.regex is not None:
            from llguidance import regex_to_lark

            return f"start: /{regex_to_lark(_escaped(self.regex), 'dw') or '(?:)'}/"
        return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, self.choices or ()))


def _check_size(characters: int) -> None:
    if characters > MAX_SOURCE:
        raise ValueError(f"should have at most {MAX_SOURCE:,} characters, and has {characters:,}")


def _escaped(pattern: str) -> str:
    """A lone surrogate is then refused like any other fault of a pattern."""
    return pattern.encode(errors="backslashreplace").decode()
