"""Compiles a request's constraint and its chat's frame as one grammar, and explains a failure."""

import contextlib
import functools
import json
from collections.abc import Callable

from llamaloom.errors import ConstraintError, warn
from llamaloom.hookspecs import SamplerContext
from llamaloom.hookspecs.schemas import Schema

from .lengths import check_lark
from .matching import Matcher
from .parser_pool import Grammar, ParserPool
from .schemas import explain_fault

_FRAME = "The grammar for these tools"


def compile_matcher(
    context: SamplerContext, answer: str | None, what: str, frame: str | None, schema: Schema | None
) -> Callable[[SamplerContext], Matcher]:
    """What makes a matcher for each answer.

    `frame` is the Lark of a whole reply, and `answer` that of its answer, which messages call
    `what`. One of the two may be None. `schema` is what the answer was made from, if anything.
    """
    pool, fallback = context.tokenizer.derived(ParserPool), context.frame and context.frame.fallback

    def compiled(frame: str | None, *, retry: bool) -> Callable[[SamplerContext], Matcher]:
        text = frame or answer or ""
        if frame and answer:
            parts = [{"lark_grammar": frame}, {"name": "answer", "lark_grammar": answer}]
            text = json.dumps({"grammars": parts})
        # A frame's groups are shallow, whereas an answer's may be nested without end.
        groups = sum(map((answer or "").count, ("\n", "\\n", "(", '": {')))
        grammar = pool.grammar(text, (frame or "").count("\n") + groups)
        if grammar.compiles is False and not retry:
            raise ConstraintError(f"{_FRAME} cannot be compiled.")
        if not grammar.compiles:
            try:
                _check(grammar, answer, what, frame, schema)
            except ConstraintError:
                grammar.compiles = False
                raise
            grammar.compiles = True
        return functools.partial(
            Matcher, grammar=grammar, holds_answer=bool(answer), json="%json" in text
        )

    if not fallback:
        return compiled(frame, retry=True)
    with contextlib.suppress(ConstraintError):
        return compiled(frame, retry=False)
    start = compiled(fallback(bool(answer)), retry=True)
    warn("The schemas of the tools that are not strict are too complex, and are not enforced.")
    return start


def _check(
    grammar: Grammar, answer: str | None, what: str, frame: str | None, schema: Schema | None
) -> None:
    check_lark(answer or "", what)
    for lark, name in (answer or "", what), (frame or "", _FRAME):
        try:
            lark.encode()
        except UnicodeEncodeError as error:
            raise ConstraintError(f"{name} is not Unicode text: {error}.") from None
    if not (problem := grammar.ask("problem")):
        return
    if schema is not None:
        explain_fault(schema, what, grammar)
    if frame:
        own = answer and grammar.ask("problem", answer)
        what, problem = (what, own) if own else (_FRAME, problem)
    raise ConstraintError(f"{what} cannot be compiled: {problem:.600}")
