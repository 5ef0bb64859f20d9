"""Derives the marks of reasoning, answers and tool calls from a template's probe replies."""

import itertools
import re
from dataclasses import dataclass, replace

from ...hookspecs.chat import ArgumentSyntax
from ..message_style import REASONING_KEYS
from .affixes import atoms, same, split_list, split_prefix, split_suffix
from .arguments import derive_arguments
from .probes import IDS, NAMES, TEXT, THOUGHT, Prober

_CALL = re.compile(r"(?s)@name.*?@arguments")


@dataclass(frozen=True)
class CallMarks:
    """The fields of `ChatFormat` that describe tool calls."""

    calls: tuple[str, ...]
    arguments: ArgumentSyntax
    before: str
    between: str
    after: str
    parallel: bool


@dataclass(frozen=True)
class AnswerMarks:
    """The fields of `ChatFormat` that describe what stands around an answer."""

    answers: tuple[str, ...] = ()
    answer_end: str = ""
    ending: str = ""


def find_style(prober: Prober) -> None:
    """Set the prober to the first kind of message whose calls and reasoning the template shows."""
    needy = TEXT not in prober.reply(text=True) and TEXT in prober.reply(thought=True, text=True)
    usual, shown = replace(prober.style, needs_reasoning=needy), []
    for as_text, no_content in itertools.product((False, True), ("", None)):
        prober.style, prober.no_content = replace(usual, arguments_as_text=as_text), no_content
        if derive_arguments(prober, reply := prober.reply(calls=1)):
            shown.append((as_text, len(reply), no_content))
    as_text, _, prober.no_content = min(shown, key=lambda one: one[:2], default=(False, 0, ""))
    usual = replace(usual, arguments_as_text=as_text)
    for key in REASONING_KEYS:
        prober.style = replace(usual, reasoning_key=key)
        if THOUGHT in prober.reply(thought=True, text=True) + prober.reply(thought=True, calls=1):
            return
    prober.style = replace(usual, reasoning_as_part=True)
    reply = prober.reply(thought=True, text=True)
    if THOUGHT not in reply or "type" in reply:  # Some print the list of parts as it is.
        prober.style = usual


def derive_reasoning(prober: Prober) -> tuple[str, str] | None:
    """The markers that open and close reasoning, if the template writes any."""
    shared, answered = prober.split_reply(thought=True, text=True, calls=0)
    shared_with_call, called = prober.split_reply(thought=True, text=False, calls=1)
    closers = []
    if THOUGHT in answered and TEXT in answered:
        gap = answered.partition(THOUGHT)[2].partition(TEXT)[0]
        opener = prober.reply(text=True).partition(TEXT)[0]
        closers.append(_without_suffix(gap, opener).strip() or gap)
    if THOUGHT in called:
        gap = called.partition(THOUGHT)[2]
        # Without an answer to compare, the closer is what a call with no reasoning lacks.
        rest = split_suffix(gap, prober.reply(calls=1))[0]
        closers.append(gap if closers else rest.strip() or _first_atom(gap))
    if not closers:
        return None
    if THOUGHT not in answered:
        shared, answered = shared_with_call, called
    closer = split_prefix(closers[0], closers[-1])[0].strip()
    opener = answered.partition(THOUGHT)[0].strip()
    if closer and not opener:  # The prompt has opened it.
        extra = split_prefix(prober.prompt, shared)[1].strip()
        opener = extra if extra and closer not in extra else _opener_in(shared, closer)
    return (opener, closer) if opener and closer else None


def opened_reasoning(prober: Prober) -> tuple[str, str] | None:
    """An XML tag that ends the prompt but starts no earlier reply, and its closing tag."""
    shared = prober.split_reply(thought=False, text=True, calls=0)[0]
    opened = re.fullmatch(r"<(\w[^<>\s]*)>", split_prefix(prober.prompt, shared)[1].strip())
    return (opened[0], f"</{opened[1]}>") if opened else None


def _first_atom(text: str) -> str:
    return "".join(atom[0] for atom in atoms(text)[:1])


def _opener_in(prompt: str, closer: str) -> str:
    """The end of the prompt that mirrors the closer, or else its last tag or line."""
    last = atoms(prompt)
    for offset, word in enumerate(atoms(closer)):
        for index in range(len(last) - 1, max(offset, len(last) - 4) - 1, -1):
            if word[0].isalpha() and last[index][0] == word[0]:
                return prompt[last[index - offset].start() :].strip()
    if last and last[-1][0].startswith("<"):
        return last[-1][0]
    return prompt.strip().rpartition("\n")[2]


def after_reasoning(reply: str, reasoning: tuple[str, str]) -> str:
    """A reply without the empty reasoning that some templates start it with."""
    for mark in reasoning:
        shared, rest = split_prefix(reply, mark)
        reply = rest if same(shared, mark) else reply
    return reply


def derive_calls(prober: Prober, reasoning: tuple[str, str]) -> CallMarks | None:
    """The marks of tool calls, if the template writes calls in a syntax that we know."""
    if not (derived := derive_arguments(prober, prober.reply(calls=1))):
        return None
    syntax, written = derived

    def pieces(calls: int, *, answered: bool = False) -> tuple[list[str], list[str]]:
        """The texts around the calls, and each call from its name to its arguments."""
        reply = after_reasoning(prober.reply(calls=calls, answered=answered), reasoning)
        reply = re.sub(written, "@arguments", reply)
        reply = re.sub("|".join(IDS), "@id", re.sub("|".join(NAMES), "@name", reply))
        reply = re.sub(r"(?<=[\":])\d(?!\w)", "@index", reply)
        return _CALL.split(reply), _CALL.findall(reply)

    ending = prober.reply(text=True).partition(TEXT)[2]
    around, middles = pieces(2)
    if len(middles) != 2:
        around, middles = pieces(1)
        if len(middles) != 1:
            return None
        call = around[0] + middles[0] + _without_suffix(around[1], ending)
        return CallMarks((_spaced(call),), syntax, "", "\n", "", parallel=False)
    before, head, tail, between, after = split_list(*around)
    calls = [head + middles[0] + tail]
    # Some write ids only in earlier turns, and a model may do as it sees there.
    earlier, middles = pieces(2, answered=True)
    if len(middles) == 2:
        calls.append(head + middles[0] + split_list(*earlier[:3])[2])
    return CallMarks(
        tuple(dict.fromkeys(map(_spaced, calls))),
        syntax,
        before.strip(),
        f"{between.strip()} ",
        _without_suffix(after, ending).strip(),
        parallel=True,
    )


def _without_suffix(text: str, suffix: str) -> str:
    rest, shared = split_suffix(text, suffix)
    return rest if same(shared, suffix) else text


def _spaced(call: str) -> str:
    """A call's pattern that allows whitespace wherever its JSON does."""
    return re.sub(
        r'(?<=[{:,])(?=")|(?<=":)(?=@)|(?<=@arguments)(?=})|(?<=")(?=})', " ", call.strip()
    )


def derive_answers(
    prober: Prober, reasoning: tuple[str, str], marks: CallMarks | None
) -> AnswerMarks:
    """The marks around an answer's text, and the text that ends a reply."""
    opener, found, ending = after_reasoning(prober.reply(text=True), reasoning).partition(TEXT)
    if not (found and marks):
        return AnswerMarks()
    if not opener.strip():
        return AnswerMarks(ending=ending.strip())
    other, found, gap = after_reasoning(prober.reply(text=True, calls=1), reasoning).partition(TEXT)
    openers = [opener, other] if found and not same(other, reasoning[0]) else [opener]
    if found:
        head = marks.before + marks.calls[0].partition("@name")[0]
        end = split_suffix(gap.partition(NAMES[0])[0], head)[0]
    else:
        end = split_suffix(ending, prober.reply(calls=1))[0]
        if same(split_prefix(reasoning[1], end)[0], end):  # One mark ends every message.
            end = reasoning[1]
    shared, rest = split_prefix(ending, end)
    answers = tuple(dict.fromkeys(filter(None, map(str.strip, openers))))
    return AnswerMarks(answers, end.strip(), (rest if same(shared, end) else ending).strip())
