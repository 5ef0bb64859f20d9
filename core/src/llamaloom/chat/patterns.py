"""Translates a JSON Schema's `pattern`, an ECMAScript regular expression, into Lark.

The caller says how each set of characters is written, so that the result can match a text with its
escapes.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable

Characters = tuple[tuple[int, int], ...]
"""Sorted, inclusive ranges of code points."""
_Node = str | list[list["_Node"]]
"""An anchor, the Lark of anything else, or a group's alternatives."""

EVERY: Characters = ((0, 0xD7FF), (0xE000, 0x10FFFF))
MAX_COUNT = 100_000
_MAX_LENGTH, _MAX_DEPTH = 4000, 16
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?([Zz]|[+-]{_CLOCK})"
_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_BYTE = "(25[0-5]|(2[0-4]|1[0-9]|[1-9]|)[0-9])"
_HEX = "[0-9a-fA-F]{1,4}"
_GROUPS = ["", *(f"({_HEX}(:{_HEX}){{0,{more}}})?" for more in range(7))]
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": rf"P((\d+D|\d+M(\d+D)?|\d+Y(\d+M(\d+D)?)?)({_SPAN})?|{_SPAN}|\d+W)",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": rf"[A-Za-z0-9_%+'-]+(\.[A-Za-z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [f"{_HEX}(:{_HEX}){{7}}", *(f"{_GROUPS[n]}::{_GROUPS[7 - n]}" for n in range(8))]
    ),
    "uri": "[a-z][a-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9A-Fa-f]{2})+",
}
"""The pattern of each string `format` that a strict tool may have."""
_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,5}\}|[pP]\{\w+\}|.)"
_TOKEN = re.compile(
    rf"(?P<count>[*+?]|\{{\d+(?:,\d*)?\}})\??|(?P<open>\((?:\?:|\?P?<\w+>)?)"
    rf"|(?P<set>\[(?:\\.|[^\]\\])*\])|{_ESCAPE}|.",
    re.DOTALL,
)
_RANGE = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0}
_WORD = ((48, 57), (65, 90), (95, 95), (97, 122))
_SPACE = " \t\n\r\f\v\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)


class IrregularPatternError(Exception):
    """A pattern looks around, refers back, is too large or has an unknown syntax."""


def characters(text: Iterable[str]) -> Characters:
    return _joined((ord(one), ord(one)) for one in text)


def without(first: Characters, second: Characters) -> Characters:
    edges = [-1, *itertools.chain.from_iterable(second), 0x110000]
    gaps = [(low + 1, high - 1) for low, high in zip(edges[::2], edges[1::2], strict=True)]
    both = ((max(a, c), min(b, d)) for a, b in first for c, d in gaps)
    return tuple((low, high) for low, high in both if low <= high)


def pattern_to_lark(pattern: str, spell: Callable[[Characters], str], *, wide: bool) -> str:
    """A lexeme's body for the texts in which the pattern is found.

    Where ECMAScript and Python disagree, as on `\\w`, it allows what either does if `wide`, and
    else what both do.
    """
    if len(pattern) > _MAX_LENGTH:
        raise IrregularPatternError
    groups: list[list[list[_Node]]] = [[[]]]
    for token in _TOKEN.finditer(pattern):
        word, nodes = token[0], groups[-1][-1]
        if count := token["count"]:
            sizes = [int(size) for size in re.findall(r"\d+", count)]
            if not nodes or sizes != sorted(sizes) or max(sizes, default=0) > MAX_COUNT:
                raise IrregularPatternError
            never = sizes[-1:] == [0] and not count.endswith(",}")
            nodes[-1] = '""' if never else f"({_lark(nodes[-1], '', '')}){count}"
        elif token["open"] and len(groups) < _MAX_DEPTH:
            groups.append([[]])
            nodes.append(groups[-1])
        elif word == ")" and len(groups) > 1:
            groups.pop()
        elif word == "|":
            groups[-1].append([])
        elif word in ("^", "$"):
            nodes.append(word)
        elif token["open"] or word in (")", "[", "\\") or not (found := _set(word, wide=wide)):
            raise IrregularPatternError
        else:
            nodes.append(spell(found))
    if len(groups) > 1:
        raise IrregularPatternError
    return _lark(groups[0], f"{spell(EVERY)}*", f"{spell(EVERY)}*")


def _lark(node: _Node, before: str, after: str) -> str:
    """`before` and `after` are the free text at the edges, where only an anchor may stand."""
    if isinstance(node, list):
        options = []
        for nodes in node:
            last = max(len(nodes) - 1, 0)
            parts = [
                _lark(one, "" if index else before, after if index == last else "")
                for index, one in enumerate(nodes or ['""'])
            ]
            options.append(" ".join(parts))
        return f"({' | '.join(options)})"
    if node in ("^", "$"):
        if not (before if node == "^" else after):
            raise IrregularPatternError
        return (after if node == "^" else before) or '""'
    return f"{before} {node} {after}".strip()


def _set(word: str, *, wide: bool) -> Characters:
    if word == ".":
        return without(EVERY, characters("\n" if wide else "\n\r\u2028\u2029"))
    if word[0] != "[":
        return _atom(word, wide=wide)
    negated, ranges = word[1] == "^", list[tuple[int, int]]()
    if "[:" in word[1:] or "&&" in word:  # Other dialects read these as operators.
        raise IrregularPatternError
    for first, last in _RANGE.findall(word[1 + negated : -1]):
        low = _atom(first, wide=wide != negated)
        high = _atom(last, wide=wide != negated) if last else ()
        if last and all(len(end) == 1 and end[0][0] == end[0][1] for end in (low, high)):
            ranges.append((low[0][0], high[0][0]))
        else:
            ranges += [*low, *high, *characters("-" if last else "")]
    if any(low > high for low, high in ranges):
        raise IrregularPatternError
    rest = without(EVERY, _joined(ranges))
    return rest if negated else without(EVERY, rest)


def _atom(word: str, *, wide: bool) -> Characters:
    letter, argument = word[1:2], word[2:].strip("{}")
    if letter in ("D", "W", "S", "P"):
        return without(EVERY, _atom(f"\\{letter.lower()}{word[2:]}", wide=not wide))
    if letter == "d":
        return _WORD[:1]
    if letter == "w":
        return _WORD + without(EVERY, ((0, 127),)) if wide else _WORD
    if letter == "s":
        return characters(_SPACE + "\x1c\x1d\x1e\x1f\x85\ufeff" if wide else _SPACE)
    if letter == "p" and re.fullmatch("[LMNPSZ][a-z]?", argument):
        return _category(argument)
    if letter in ("x", "u") and argument:
        code = int(argument, 16)
    elif letter.isalnum() and letter not in _CONTROLS:
        raise IrregularPatternError
    else:
        code = _CONTROLS.get(letter, ord(word[-1]))
    if 0xD800 <= code <= 0xDFFF:
        raise IrregularPatternError
    return ((code, code),)


@functools.cache
def _category(name: str) -> Characters:
    codes = map(chr, range(0x32400))  # The planes beyond have next to nothing of these.
    return characters(one for one in codes if unicodedata.category(one).startswith(name))


def _joined(ranges: Iterable[tuple[int, int]]) -> Characters:
    joined: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = joined[-1][0], max(joined[-1][1], high)
        else:
            joined.append((low, high))
    return tuple(joined)
