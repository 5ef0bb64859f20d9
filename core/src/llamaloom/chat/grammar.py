"""The grammar of a whole reply: reasoning, then an answer or tool calls or both."""

import functools
import re
from collections.abc import Mapping
from dataclasses import replace

from ..errors import abridged, warn
from ..hookspecs import Frame
from .arguments import argument_rules
from .lark import ANY, SPACE, LarkBuilder, either, is_token, lacking, literal
from .markers import BLANK, ReplySyntax

_LINES = r"/\n{1,8}/?"
_BARE = literal("{"), literal("```json")
"""How calls start that only their tool's name tells from other text."""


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
    calls = _calls(lark, syntax, arguments, constrained=constrained)
    start_rule = _reply(lark, syntax, calls, constrained=constrained, exact=exact)
    return lark.text(start_rule), loosened


def _reply(
    lark: LarkBuilder,
    syntax: ReplySyntax,
    calls: list[list[str]],
    *,
    constrained: bool,
    exact: bool,
) -> str:
    form, start = syntax.format, syntax.start
    opens = syntax.reasoning and syntax.may_reason and start == "fresh"
    called = [lark.at_once(c) if exact and c[0] not in _BARE else lark.opening(c) for c in calls]
    if syntax.required:
        bodies = called
    elif form.answers:
        openers = [lark.opening(lark.items(mark)) for mark in form.answers]
        opener = '""' if start == "answer" else either(openers)
        ending = _ending(lark, syntax)
        if constrained:
            closed = " ".join([lark.mark(form.answer_end), *ending])
            bodies = [*called, f"{opener} @answer ({closed})?"]
        else:
            ended = lark.until(ANY, form.answer_end)
            free = lark.lexeme(
                lacking([lark.spelled(lark.items(form.answer_end)[0])]) + f" & {ANY}"
            )
            bodies = [*called, f"{opener} ({free} | {ended} {either([*called, *ending])}?)"]
    else:
        bodies = [*called, "@answer"] if constrained else _text_then_calls(lark, syntax, calls)
    body = lark.rule(either(bodies))
    # Free text takes the space after reasoning in, and so does the start of a call.
    spaced = f"{_LINES} {body}" if exact else body
    if syntax.reasoning and (opens or start == "reasoning"):
        opener, closer = syntax.reasoning
        reasoned = f"{lark.until(ANY, closer)} {spaced}"
        return f"{lark.at_once(lark.items(opener))} {reasoned} | {body}" if opens else reasoned
    if syntax.reasoning and start == "fresh":
        return f"{lark.at_once(lark.items(' '.join(syntax.reasoning)))} {spaced} | {body}"
    return body


def _calls(
    lark: LarkBuilder, syntax: ReplySyntax, arguments: Mapping[str, str], *, constrained: bool
) -> list[list[str]]:
    """The items of all of a reply's calls, for each way that the first may start."""
    form, singles, firsts = syntax.format, [], []
    variants: dict[tuple[str, str], list[str]] = {}
    for call in form.calls if arguments else ():
        head, tail = call.split("@arguments")
        lead, _, middle = head.partition("@name")
        variants.setdefault((lead, tail), []).append(middle)
    for (lead, tail), middles in variants.items():
        words, ends = lark.items(lead), lark.items(tail)
        named = {}
        for name, rule in arguments.items():
            middle = either([lark.mark(middle, name=literal(name)) for middle in middles])
            named[name] = f"{lark.rule(middle)} {rule}"
        any_tool = lark.rule(either([f"{literal(name)} {rest}" for name, rest in named.items()]))
        singles.append([*words, any_tool, *ends])
        if form.before:
            firsts.append([*lark.items(form.before), SPACE, *singles[-1]])
        elif not words or words[0] in _BARE:
            firsts += [
                [
                    *_bare_head(lark, f"{lead}@name{middle}", name, constrained=constrained),
                    rule,
                    *ends,
                ]
                for name, rule in arguments.items()
                for middle in middles
            ]
        elif form.answers and not (words[1:] or is_token(words[0])):
            # The lexer never goes back, and the marker of an answer may start as this does.
            firsts += [[literal(lead + name), rest, *ends] for name, rest in named.items()]
        else:
            firsts.append(singles[-1])
    rest = [SPACE, *lark.items(form.after), *_ending(lark, syntax)]
    if singles and syntax.parallel:
        one = lark.rule(either([" ".join(items) for items in singles]))
        rest.insert(0, lark.rule(f"({lark.mark(form.between)} {one})*"))
    return [[*items, lark.rule(" ".join(rest))] for items in firsts]


def _bare_head(lark: LarkBuilder, head: str, name: str, *, constrained: bool) -> list[str]:
    items = lark.items(head, name=literal(name))
    if not (constrained and items[0] == literal("{")):
        return items
    # The lexer never goes back, so these must be the lexemes of an answer in JSON.
    words = re.findall(r'"[^"]*"|[:,]', head.replace("@name", name))
    return [items[0], SPACE, *(literal(w) if w[1:] else f"/{w}{BLANK}{{0,8}}/" for w in words)]


def _ending(lark: LarkBuilder, syntax: ReplySyntax) -> list[str]:
    return [f"({lark.mark(syntax.format.ending)})?"] if syntax.format.ending else []


def _text_then_calls(lark: LarkBuilder, syntax: ReplySyntax, calls: list[list[str]]) -> list[str]:
    """Any text, which becomes a call with a call's first word, or for bare JSON with its name."""
    names, cut = set(map(literal, syntax.tools)), []
    for items in calls:
        bare = items[0] in _BARE or (items[0] in names and not is_token(items[1]))
        size = 2 + next(n for n, item in enumerate(items) if item in names) if bare else 1
        cut.append((" ".join(items[:size]).replace(SPACE, f"/{BLANK}*/"), " ".join(items[size:])))
    triggers = dict.fromkeys(trigger for trigger, _ in cut)
    allowed = ANY
    if tokens := [lark.spelled(trigger) for trigger in triggers if is_token(trigger)]:
        allowed += f" & {lacking(tokens)}"
    if syntax.reasoning:
        opener = lark.spelled(lark.items(syntax.reasoning[0])[0])
        allowed += rf" & ~(/\s*/ {opener} {ANY})"
    lead = lark.lexeme(allowed)
    words = [trigger for trigger in triggers if not is_token(trigger)]
    text = lark.lexeme(f"{lead} & {lacking(words)}") if words else lead
    return [text] + [
        f"{text} {trigger} {rest}"
        if is_token(trigger)
        else f"{lark.rule(f'{lead} {trigger}', lazy=True)} {rest}"
        for trigger, rest in cut
    ]
