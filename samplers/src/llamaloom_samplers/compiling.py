"""Compiles a request's constraint and its chat's frame as one grammar, and explains a failure."""

import functools
import json
from collections.abc import Callable

from llamaloom.errors import ConstraintError
from llamaloom.hookspecs import SamplerContext, Tokenizer
from llamaloom.hookspecs.schemas import Schema

from .lengths import MAX_SOURCE, check_lark
from .matching import Matcher
from .parser_pool import Grammar, ParserPool
from .schemas import explain_fault, prepare_schema

_FRAME = "The grammar for these tools"


class Compilation:
    """Collects the schemas that go into a grammar, so that a fault can be traced back to one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._size = tokenizer, 0
        self._schemas: list[tuple[Schema, str]] = []

    def schema(self, schema: Schema, what: str) -> str:
        """The Lark for a JSON Schema. `what` is its name in messages."""
        self._size += len(json.dumps(schema, ensure_ascii=False))
        if self._size > MAX_SOURCE:
            raise ConstraintError(
                f"{what} brings the request's schemas to over {MAX_SOURCE:,} characters. Give "
                "fewer tools, or simplify them."
            )
        self._schemas.append((prepared := prepare_schema(schema, what), what))
        return f"%json {json.dumps(prepared)}"

    def matcher(
        self, answer: str | None, what: str, frame: str | None
    ) -> Callable[[SamplerContext], Matcher]:
        """What makes a matcher for each answer.

        `frame` is the Lark of a whole reply, and `answer` that of its answer, which messages call
        `what`. One of the two may be None.
        """
        text = frame or answer or ""
        if frame and answer:
            parts = [{"lark_grammar": frame}, {"name": "answer", "lark_grammar": answer}]
            text = json.dumps({"grammars": parts})
        grammar = self._tokenizer.derived(ParserPool).grammar(text)
        if not grammar.compiles:
            self._check(grammar, answer, what, frame)
            grammar.compiles = True
        return functools.partial(
            Matcher, grammar=grammar, holds_answer=bool(answer), json="%json" in text
        )

    def _check(self, grammar: Grammar, answer: str | None, what: str, frame: str | None) -> None:
        for lark, name in (answer or "", what), (frame or "", _FRAME):
            check_lark(lark, name)
            try:
                lark.encode()
            except UnicodeEncodeError as error:
                raise ConstraintError(f"{name} is not Unicode text: {error}.") from None
        if not (problem := grammar.ask("problem")):
            return
        explain_fault(self._schemas, grammar)
        if frame:
            own = answer and grammar.ask("problem", answer)
            what, problem = (what, own) if own else (_FRAME, problem)
        raise ConstraintError(f"{what} cannot be compiled: {problem:.600}")
