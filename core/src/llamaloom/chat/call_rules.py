"""The grammar of a reply's tool calls around their arguments, and of the text that leads to them.

All tools share each marker's rule. No lexeme that can match free text is made for a single tool,
because the lexer would have to follow all of those at every token.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..hookspecs import ChatFormat
from .call_variants import call_leads, call_patterns
from .lark import ANY, SPACE, LarkBuilder, either, is_token, lacking, literal
from .markers import BLANK, ReplySyntax

_BARE = literal("{"), literal("```json")
"""How calls start that only their tool's name tells from other text."""
_NO_LETTER = r"/[^A-Za-z0-9_.\/:-]/"


@dataclass(frozen=True)
class Calls:
    """One way to start a reply's calls, with all that follows."""

    start: list[str]
    """The items before the first tool's name."""
    rest: str
    closed_rest: str
    """Like `rest`, but the first call may not lack its closing tag."""
    names: str
    """A lexeme for the texts that, after `start`, begin with a tool's name.

    It is empty if `start` has the name.
    """
    announced: bool
    """Whether its first item is there only to announce calls."""

    @property
    def items(self) -> list[str]:
        return [*self.start, self.rest]

    @property
    def bare(self) -> bool:
        return self.start[0] in _BARE


def call_rules(
    lark: LarkBuilder, syntax: ReplySyntax, arguments: Mapping[str, str], *, constrained: bool
) -> list[Calls]:
    """Each way to start the calls. `arguments` has the rule of each tool's arguments."""
    form, ways = syntax.format, dict[str, tuple[list[str], list[str]]]()
    for call in call_patterns(form) if arguments else ():
        head, _, tail = call.partition("@arguments")
        start, _, middle = head.partition("@name")
        ways.setdefault(start, ([], []))[0].append(middle)
        ways[start][1].append(tail)

    singles = []
    for start, (middles, tails) in ways.items():
        items, named = lark.items(start), _named(lark, middles, arguments)
        if constrained and items[:1] == [literal("{")] and not form.before:
            items, named = [items[0], SPACE], _named_as_json(start, middles, arguments)
        closed = [
            tail for tail in tails if not any(tail != t and t.startswith(tail) for t in tails)
        ]
        endings = [either(list(map(lark.mark, some))) for some in (tails, closed)]
        usual = any(call.startswith(f"{start}@name") for call in form.calls)
        # The lexer never goes back, and the marker of an answer may start as this does.
        rivalled = form.answers and items == [literal(start)]
        if form.before or (items and not rivalled):
            singles.append((items, named, endings, usual))
        else:  # The name is a part of the call's first word.
            for name, rest in named.items():
                word = literal(start + json.loads(name))
                singles.append(([word], {"": rest}, endings, usual))

    def any_tool(named: dict[str, str]) -> str:
        return lark.rule(either([f"{name} {rest}" for name, rest in named.items()]))

    more = " ".join(
        [SPACE, *lark.items(form.after and f"{form.after} "), *ending_rules(lark, syntax)]
    )
    if singles and syntax.parallel:
        each = [" ".join([*items, any_tool(named), ends[0]]) for items, named, ends, _ in singles]
        more = lark.rule(f"({lark.mark(form.between)} {lark.rule(either(each))})* {more}")
    made = []
    for items, named, endings, usual in singles:
        rests = [lark.rule(f"{any_tool(named)} {ending} {more}") for ending in endings]
        whole = {literal(name) for name in arguments}
        names = either(list(named)) + (
            f" ({_NO_LETTER} {ANY})?" if whole & named.keys() else f" {ANY}"
        )
        for lead in call_leads(form):
            start_items = [*lark.items(lead), SPACE, *items] if lead else items
            announced = usual and lead == form.before and _announces(lark, start_items[0], form)
            made.append(
                Calls(start_items, rests[0], rests[1], "" if "" in named else names, announced)
            )
    return made


def _announces(lark: LarkBuilder, item: str, form: type[ChatFormat]) -> bool:
    """Whether a call's first item is neither JSON, nor a word of prose, nor a reply's ending."""
    prose = re.fullmatch(r'"\w+:?"', item)
    return not (item in _BARE or prose or [item] == lark.items(form.ending)[:1])


def ending_rules(lark: LarkBuilder, syntax: ReplySyntax) -> list[str]:
    return [f"({lark.mark(syntax.format.ending)} {SPACE})?"] if syntax.format.ending else []


def _named(
    lark: LarkBuilder, middles: Sequence[str], arguments: Mapping[str, str]
) -> dict[str, str]:
    """Each tool's name, with any word that always adjoins it, and the rest up to the tail."""

    @functools.cache
    def after(name: str) -> tuple[str, str]:
        ways = [lark.items(middle.replace("@name", name)) for middle in middles]
        first = ways[0][0] if ways[0] else ""
        word = json.loads(first) if first[:1] == '"' and all(w[:1] == [first] for w in ways) else ""
        for way in ways:
            if word:
                del way[0]
            elif way[:1] == [SPACE] and re.match(r'"\w', "".join(way[1:2])):
                way[0] = "SPACE"  # The next word would become a part of the name.
        return word, lark.rule(either([" ".join(way) or '""' for way in ways]))

    repeated, named = any("@name" in middle for middle in middles), {}
    for name, rule in arguments.items():
        word, middle = after(name if repeated else "")
        named[literal(name + word)] = f"{middle} {rule}"
    return named


def _named_as_json(
    start: str, middles: Sequence[str], arguments: Mapping[str, str]
) -> dict[str, str]:
    """The lexer never goes back, so these must be the lexemes of an answer in JSON."""

    def spelled(head: str) -> str:
        words = re.findall(r'"[^"]*"|[:,]', head)
        return " ".join(literal(word) if word[1:] else f"/{word}{BLANK}{{0,8}}/" for word in words)

    return {
        spelled(f"{start}{name}{middle}"): rule
        for name, rule in arguments.items()
        for middle in middles
    }


def text_then_calls(lark: LarkBuilder, syntax: ReplySyntax, calls: Sequence[Calls]) -> str:
    """Any text, which becomes a call at the word that announces one, or else at a tool's name."""
    allowed = ANY
    if syntax.reasoning:
        opener = lark.spelled(lark.items(syntax.reasoning[0])[0])
        allowed += rf" & ~(/\s*/ {opener} {ANY})"
    watched = [(one, 1 if one.announced else _trigger_size(one), one.rest) for one in calls]
    # Any text can spell an ending that has no control token.
    tokens = any(map(is_token, lark.items(syntax.format.ending)[:1]))
    ending = " ".join(ending_rules(lark, syntax)) if tokens else ""
    return _watching(lark, allowed, watched, lambda text: f"{text} {ending}", mentions=False)


def reasoning_with_calls(lark: LarkBuilder, closer: str, calls: Sequence[Calls], reply: str) -> str:
    """Reasoning, its closing marker and the `reply`. After calls within it, the model may end.

    Such calls are held to their schemas too, for it only shows later whether they are meant.
    """
    name, _ = lark.reserve("reasoning")
    allowed = f"{ANY} & {lark.without(closer)}"
    watched = [(one, _trigger_size(one), f"{one.closed_rest} {name}?") for one in calls]

    def closed(text: str) -> str:
        return f"{lark.until(text, closer)} {reply}"

    lark.define(name, _watching(lark, allowed, watched, closed, mentions=True))
    return name


def _trigger_size(calls: Calls) -> int:
    """The number of first items that one lexeme can be, or 1 for a control token."""
    text = list(itertools.takewhile(lambda item: item[0] == '"' or item == SPACE, calls.start))
    while text[-1:] == [SPACE]:
        text.pop()
    return len(text) or 1


def _is_glued(calls: Calls) -> bool:
    return calls.start[0] == literal("<") and any(map(is_token, calls.start[1:2]))


def _watching(
    lark: LarkBuilder,
    allowed: str,
    watched: Sequence[tuple[Calls, int, str]],
    ended: Callable[[str], str],
    *,
    mentions: bool,
) -> str:
    """Text that is `ended` with no call, or that has the first items of some calls, and the rest.

    If those items reach up to the name and no tool's follows, they were text, which goes on. For
    calls that are announced, that holds only with `mentions`.
    """
    # DeepSeek's tags are `<` and a token. Only the token announces a call: any text has `<`.
    watched = [(one, 2 if _is_glued(one) else size, rest) for one, size, rest in watched]
    triggers = [
        " ".join(one.start[1 if _is_glued(one) else 0 : size]).replace(SPACE, f"/{BLANK}*/")
        for one, size, _ in watched
    ]
    if tokens := [lark.spelled(trigger) for trigger in triggers if is_token(trigger)]:
        allowed += f" & {lacking(tokens)}"
    words = [trigger for trigger in triggers if not is_token(trigger)]

    def text_rule(condition: str) -> str:
        name, new = lark.reserve((allowed, condition, mentions))
        if not new:
            return name
        lead = lark.lexeme(allowed + condition)
        text = lark.lexeme(f"{lead} & {lacking(words)}") if words else lead
        options = [ended(text)]
        for trigger, (one, size, rest) in zip(triggers, watched, strict=True):
            following = [" ".join([*one.start[size:], rest])]
            if one.names and size == len(one.start) and (mentions or not one.announced):
                following.append(text_rule(f" & ~{lark.lexeme(one.names)}"))
            before = lark.lexeme(f"{text} {one.start[0]}") if _is_glued(one) else text
            up_to = (
                f"{before} {trigger}"
                if is_token(trigger)
                else lark.rule(f"{lead} {trigger}", lazy=True)
            )
            options.append(f"{up_to} {either(following)}")
        lark.define(name, either(options))
        return name

    return text_rule("")
