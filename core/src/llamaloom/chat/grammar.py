"""The grammar of a whole reply: reasoning, then an answer or tool calls or both."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from ..errors import abridged, warn
from ..hookspecs import Frame
from .arguments import argument_rules
from .call_rules import Calls, call_rules, ending_rules, reasoning_with_calls, text_then_calls
from .call_variants import calls_in_reasoning
from .lark import ANY, SPACE, LarkBuilder, either, is_token, lacking
from .markers import ReplySyntax

_LINES = r"/\n{1,8}/?"


def reply_frame(syntax: ReplySyntax, controls: Mapping[str, int], begun: str) -> Frame:
    """The frame of a reply whose answer has `begun`. `controls` are the tokens of its markers."""

    def grammar(syntax: ReplySyntax, constrained: bool) -> str | None:
        text, loosened = _reply_grammar(syntax, tuple(controls.items()), constrained)
        if loosened:
            warn(f"Some rules of tools that are not strict are not enforced: {abridged(loosened)}.")
        return text

    unchecked = {name: syntax.tools[name] if name in syntax.strict else {} for name in syntax.tools}
    fallback = functools.partial(grammar, replace(syntax, tools=unchecked))
    return Frame(
        functools.partial(grammar, syntax),
        needed=bool(syntax.tools),
        begun=begun,
        fallback=None if unchecked == syntax.tools else fallback,
    )


@functools.lru_cache(maxsize=16)  # An agent sends the same tools with every request.
def _reply_grammar(
    syntax: ReplySyntax, controls: tuple[tuple[str, int], ...], constrained: bool
) -> tuple[str | None, list[str]]:
    """The Lark grammar of a reply, or None if it is free, and the rules that it leaves out."""
    form, start = syntax.format, syntax.start
    opens = syntax.reasoning and syntax.may_reason and start == "fresh"
    if not (syntax.tools or (constrained and (opens or start == "reasoning" or form.answers))):
        return None, []
    # A constrained answer may start with spaces of its own.
    exact = constrained and not (form.answers or syntax.required)
    lark = LarkBuilder(dict(controls), lead=_LINES if exact else SPACE)
    arguments, loosened = argument_rules(lark, form.arguments, syntax.tools, syntax.strict)
    calls = call_rules(lark, syntax, arguments, constrained=constrained)
    start_rule = _reply(lark, syntax, calls, constrained=constrained, exact=exact)
    return lark.text(start_rule), loosened


def _reply(
    lark: LarkBuilder,
    syntax: ReplySyntax,
    calls: list[Calls],
    *,
    constrained: bool,
    exact: bool,
) -> str:
    form, start = syntax.format, syntax.start
    opens = syntax.reasoning and syntax.may_reason and start == "fresh"
    called = [(lark.at_once if exact and not c.bare else lark.opening)(c.items) for c in calls]
    if syntax.required:
        bodies = called
    elif form.answers:
        openers = [lark.opening(lark.items(mark)) for mark in form.answers]
        opener = '""' if start == "answer" else either(openers)
        ending = ending_rules(lark, syntax)
        if constrained:
            closed = " ".join([lark.mark(form.answer_end), *ending])
            bodies = [*called, f"{opener} @answer ({closed})?"]
        else:
            ended = lark.until(ANY, form.answer_end)
            free = lark.lexeme(
                lacking([lark.spelled(lark.items(form.answer_end)[0])]) + f" & {ANY}"
            )
            answers = [free, f"{ended} {either([*called, *ending])}?"]
            # An ending that is text, and not a token, is a part of `free`.
            cut_short = ending and form.answer_end.startswith(form.ending)
            if cut_short and is_token(lark.items(form.ending)[0]):
                answers.append(lark.until(ANY, form.ending))
            bodies = [*called, f"{opener} {either(answers)}"]
    else:
        bodies = [*called, "@answer"] if constrained else [text_then_calls(lark, syntax, calls)]
    body = lark.rule(either(bodies))
    # Free text takes the space after reasoning in, and so does the start of a call.
    spaced = f"{_LINES} {body}" if exact else body
    if syntax.lone_closer:
        body = f"{lark.at_once(lark.items(syntax.lone_closer))} {spaced} | {body}"
    if syntax.reasoning and (opens or start == "reasoning"):
        opener, closer = syntax.reasoning
        early = calls if syntax.tools and calls_in_reasoning(form) else []
        reasoned = reasoning_with_calls(lark, closer, early, spaced)
        return f"{lark.at_once(lark.items(opener))} {reasoned} | {body}" if opens else reasoned
    if syntax.reasoning and start == "fresh":
        return f"{lark.at_once(lark.items(' '.join(syntax.reasoning)))} {spaced} | {body}"
    return body
