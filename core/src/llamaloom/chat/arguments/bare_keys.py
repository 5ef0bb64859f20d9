"""What the syntaxes with unquoted keys share: such keys, and the parser of their literals."""

import re
from collections.abc import Callable

from ..lark import SPACE, lacking, literal
from ..markers import marker
from ..messages import as_json
from ..scanner import Scanner, Waiting
from .base import WORDS, ArgumentGrammar, Key

_WORD = re.compile(r"[^\s,:(){}\[\]]+(?=[\s,:(){}\[\]])|[,:(){}\[\]]")
_JSON_WORDS = {python: word for word, python in WORDS.values()}
Reader = Callable[[], Waiting[bool]]
"""Parses a string or a key if one comes next, and says whether one did."""


def bare_key(grammar: ArgumentGrammar, key: Key, sign: str, quote: str = "") -> str | None:
    """A lexeme for a key with the `sign` after it. None if the key cannot stand bare."""
    shape = rf"""[^\s{sign},"'(){{}}\[\]]([^\n{sign}]*[^\s{sign}])?"""
    if key.name is not None and (
        not re.fullmatch(shape, key.name) or (quote and quote in key.name)
    ):
        return None
    within = f"/{shape}/ & {lacking([literal(quote)])}" if quote else f"/{shape}/"
    text = grammar.key_text(key, within=within)
    return grammar.lark.lexeme(f"{text} {SPACE} {literal(sign)} {SPACE}")


def parse_bare_key(scan: Scanner, sign: str) -> Waiting[bool]:
    parts: list[str] = []
    if found := (yield from scan.until([marker(sign)], parts)):
        scan.emit("arguments", f"{as_json(''.join(parts))}: ")
    return bool(found)


def parse_literal(scan: Scanner, string: Reader, key: Reader) -> Waiting[bool]:
    """Pass one value on as JSON. False if the text ends within it."""
    open_brackets: list[str] = []
    last = ""
    while True:
        yield from scan.skip_space()
        if not scan.text:
            return False
        closing = scan.text[0] in "]}"
        if last == "," and not closing:  # Python allows one after the last item.
            scan.emit("arguments", ", ")
        if last in ("{", ",") and open_brackets[-1:] == ["{"] and not closing:
            if not (yield from key()):
                return False
            last = ":"
            continue
        if (yield from string()):
            last = "string"
        elif not (last := (yield from scan.take(_WORD))):
            return False
        elif last != ",":
            scan.emit("arguments", _JSON_WORDS.get(last, last))
        if last in ("{", "["):
            open_brackets.append(last)
        elif last in ("}", "]"):
            del open_brackets[-1:]
        if not open_brackets:
            return True
