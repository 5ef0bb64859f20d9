"""Chooses between the chat formats that plugins declare and what a template itself writes."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...hookspecs import ChatFormat, Tokenizer
from ..markers import ReplySyntax
from ..output_parser import OutputParser
from ..template import ChatTemplate
from .affixes import same, squeezed
from .derivation import (
    after_reasoning,
    derive_answers,
    derive_calls,
    derive_reasoning,
    find_style,
    opened_reasoning,
)
from .probes import ARGUMENTS, NAMES, SCHEMA, Prober

DERIVED = "derived"


@dataclass(frozen=True)
class Detected:
    """A template with its chat format."""

    template: ChatTemplate
    format: type[ChatFormat]
    name: str
    """That of the declared format whose calls are used, or `DERIVED`."""
    reasons: bool
    """Whether the template or the vocabulary has the format's reasoning markers."""

    @property
    def native(self) -> bool:
        """Whether the calls are the model's own, and not the generic ones that we ask for."""
        return self.name == DERIVED or bool(self.format.signs)


def detect(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    declared: Mapping[str, type[ChatFormat]],
    variables: Mapping[str, Any],
) -> Detected:
    """The declared format with the most signs. Probes correct it if it is tentative.

    The template's `variables` count, because some choose a syntax.
    """
    source = template.source.replace('\\"', '"')
    fitting = [name for name, form in declared.items() if all(s in source for s in form.signs)]
    name = max(fitting, key=lambda name: _rank(declared[name]), default="none")
    form = declared.get(name, ChatFormat)
    ends = set(filter(None, map(template.spell, tokenizer.end_tokens)))
    prober = Prober(template, form.adapt, ends, variables)
    if form.prelude and NAMES[0] not in prober.reply(calls=1):
        template = ChatTemplate(form.prelude + template.source, tokenizer, origin=template.origin)
        prober = Prober(template, form.adapt, ends, variables)
    find_style(prober)
    fields: dict[str, Any] = {}
    if form.tentative or form is ChatFormat:
        written = derive_reasoning(prober)
        fields = _call_fields(prober, form, written or form.reasoning)
        reasoning = opened_reasoning(prober)
        if not (reasoning and (reasoning[1] in source or (written and "</" in written[1]))):
            reasoning = written
        if reasoning and not all(map(same, reasoning, form.reasoning)):
            fields["reasoning"] = reasoning
        name = DERIVED if "calls" in fields else name
        form = type(form.__name__, (form,), fields) if fields else form
    known = any(squeezed(mark) in squeezed(source) for mark in form.reasoning)
    known = known or len(tokenizer.encode(form.reasoning[0], special=True)) == 1
    return Detected(template.styled(prober.style), form, name, known or "reasoning" in fields)


def _rank(form: type[ChatFormat]) -> tuple[int, bool]:
    return len(form.signs), bool(form.signs) and not form.tentative


def _call_fields(
    prober: Prober, form: type[ChatFormat], reasoning: tuple[str, str]
) -> dict[str, Any]:
    """The fields for the template's calls and answers, unless the format reads them as it is."""
    if not (marks := derive_calls(prober, reasoning)):
        return {}
    answers = derive_answers(prober, reasoning, marks)
    count = 2 if marks.parallel else 1
    reply = after_reasoning(prober.reply(calls=count), reasoning)
    alike = same("".join(form.answers[:1]), "".join(answers.answers[:1]))
    if form.signs and alike and _reads(form, reply, count):
        return {}
    fields = vars(marks) | vars(answers)
    # A call that starts with its bare name could not be told from text.
    marked = marks.before or answers.answers or not re.match(r"\w*@", marks.calls[0])
    closed = answers.answer_end or not answers.answers
    usable = marked and closed and _reads(type(DERIVED, (ChatFormat,), fields), reply, count)
    return fields if usable else {}


def _reads(form: type[ChatFormat], reply: str, count: int) -> bool:
    """Whether a format's parser finds the probe's calls in a reply, and nothing else."""
    syntax = ReplySyntax(form, dict.fromkeys(NAMES, SCHEMA))
    calls: list[list[str]] = []
    for kind, text in OutputParser(syntax, inline=False, constrained=False).push(reply, final=True):
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
        elif kind == "content" and not calls:
            return False
    try:
        read = [(name, json.loads(arguments)) for name, arguments in calls]
    except ValueError:
        return False
    return read == [(name, ARGUMENTS) for name in NAMES[:count]]
