"""Derives the syntax of a call's arguments from how a template writes probe arguments."""

import re
from typing import Any

from ...hookspecs.chat import ArgumentSyntax, Elements, Keywords, Notation, Tagged
from .affixes import split_list, split_prefix
from .probes import ARGUMENTS, NAMES, Prober

(_A, _FIRST), (_B, _SECOND) = ARGUMENTS.items()
_JSON = rf'\{{\s*"{_A}"\s*:\s*"{_FIRST}"\s*,\s*"{_B}"\s*:\s*"{_SECOND}"\s*\}}'
_KEYWORDS = rf"""(?<=\(){_A}=(["']){_FIRST}\1,?\s*{_B}=\1{_SECOND}\1(?=\))"""
_NOTATION = rf"\{{{_A}:(\S+?){_FIRST}\1,{_B}:\1{_SECOND}\1\}}"
_TAGGED = re.compile(f"(?s).*{NAMES[0]}(.*?){_A}(.*?){_FIRST}(.*?){_B}(.*?){_SECOND}(.*)")
_OTHER_TYPES: tuple[Any, ...] = (1, 1.5, True, None, {"x": 1}, [1])


def derive_arguments(prober: Prober, call: str) -> tuple[ArgumentSyntax, str] | None:
    """The syntax in a reply with one call, and a regex for the probe's arguments in it."""
    if re.search(_JSON, call):
        return None, _JSON
    if re.search(_KEYWORDS, call):
        return Keywords(), _KEYWORDS
    if found := re.search(_NOTATION, call):
        return Notation(found[1]), _NOTATION
    if not (found := _TAGGED.match(call)):
        return None
    first, lead, middle, _, last = (re.sub(f"{_A}|{_B}", "@key", part) for part in found.groups())
    _, opener, end, _, _ = split_list(first, middle, last)
    if not (opener and end):
        return None
    whole = re.escape(opener + call[found.end(1) : found.start(5)] + end.replace("@key", _B))
    if "@key" in end:
        start = f"{opener}@key{lead}"
        item = _item_name(prober, start)
        return (Elements(start, end, item), whole) if item else None
    spaces = lead[len(lead.rstrip()) :]
    padding = spaces if end.startswith(spaces) else ""
    typed, types = _types(prober, lead.rstrip())
    verbatim = _verbatim(prober, lead, end)
    return Tagged(f"{opener}@key{typed}", end.strip(), padding, types, verbatim), whole


def _with_second(prober: Prober, value: Any) -> str:
    """What follows the second key, if it has this value."""
    return prober.reply(calls=1, arguments={_A: _FIRST, _B: value}).partition(_B)[2]


def _item_name(prober: Prober, start: str) -> str:
    element = re.escape(start).replace("@key", r"(\w+)") + _SECOND
    found = re.search(element, _with_second(prober, [_SECOND]))
    return found[1] if found else ""


def _types(prober: Prober, lead: str) -> tuple[str, tuple[str, ...]]:
    """The text between a key and its value with `@type` where that is told, and the types."""
    head, rest = split_prefix(lead, _with_second(prober, _OTHER_TYPES[0]))
    if not (word := re.match(r"\w+", rest)):
        return lead, ()
    told = (re.match(r"\w+", _with_second(prober, value)[len(head) :]) for value in _OTHER_TYPES)
    types = dict.fromkeys(found[0] for found in (word, *told) if found)
    return f"{head}@type{rest[word.end() :]}", tuple(types)


def _verbatim(prober: Prober, lead: str, end: str) -> tuple[str, ...]:
    """The markers around a string that looks like markup."""
    value = f"{_SECOND}<&\n{_SECOND}"
    before, _, after = _with_second(prober, value).partition(value)
    opener, closer = before.removeprefix(lead), after.partition(end)[0]
    return (opener, closer) if opener and closer else ()
