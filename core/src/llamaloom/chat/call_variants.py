"""The ways in which models write tool calls, beyond those that their formats declare."""

import re

from ..hookspecs import ChatFormat

_WRAPPED = re.compile(
    r"\s*<[^<>@]+>\s*(?P<call><[^<>]*@name.*@arguments.*>)\s*<[^<>]+>\s*", re.DOTALL
)


def call_patterns(form: type[ChatFormat]) -> list[str]:
    """A format's `calls`, then those without a tag that merely wraps the one with the name.

    Qwen3-Coder often starts at `<function=`, and then may or may not write `</tool_call>`.
    """
    patterns = list(form.calls)
    for call in form.calls:
        if match := _WRAPPED.fullmatch(call):
            patterns += [call[match.start("call") :], match["call"]]
    return patterns


def call_leads(form: type[ChatFormat]) -> list[str]:
    """What may come before the first call. A tag may be missing if each call has its own."""
    tagged = all(text.lstrip().startswith("<") for text in (form.before, *form.calls))
    return [form.before, ""] if tagged else [form.before]


def calls_in_reasoning(form: type[ChatFormat]) -> bool:
    """Whether a call can be told from reasoning that is still open. Bare JSON cannot."""
    marked = all((form.before + call).lstrip().startswith(("<", "[")) for call in form.calls)
    return marked and form.reasoning[1] != form.answer_end
