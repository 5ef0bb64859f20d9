"""Keeps users' text from becoming special tokens, by escaping it while a template renders."""

import itertools
import re
from collections.abc import Collection

# Rare ideographs. They are printable and have no case, so filters and `repr` leave them alone.
_FIRST_STAND_IN = 0x20000


class SpecialTokenEscape:
    """Escapes special tokens' spellings by swapping their first character, so no offset moves."""

    def __init__(self, spellings: Collection[str], *, avoid: str) -> None:
        """No character of `avoid` is used as a stand-in."""
        used = set(avoid).union(*spellings)
        unused = (c for c in map(chr, itertools.count(_FIRST_STAND_IN)) if c not in used)
        self._spellings = spellings
        self._stand_ins = dict(zip({s[0] for s in spellings}, unused, strict=False))

    def hide_spellings(self, text: str) -> str:
        if not any(opener in text for opener in self._stand_ins):
            return text
        for spelling in self._spellings:
            text = text.replace(spelling, self._stand_ins[spelling[0]] + spelling[1:])
        return text

    def hide_openers(self, text: str) -> str:
        """Hide every character that could start a spelling, whatever follows it."""
        for opener, stand_in in self._stand_ins.items():
            text = text.replace(opener, stand_in)
        return text

    def hidden_spellings(self, text: str) -> list[tuple[int, int]]:
        """The whole range of each that `hide_spellings` hid."""
        hidden = (re.escape(self._stand_ins[one[0]] + one[1:]) for one in self._spellings)
        return [match.span() for one in hidden for match in re.finditer(one, text)]

    def reveal(self, text: str) -> tuple[str, list[tuple[int, int]]]:
        """The text with its own characters again, and the ranges where they were hidden."""
        ranges: list[tuple[int, int]] = []
        for opener, stand_in in self._stand_ins.items():
            ranges += [match.span() for match in re.finditer(stand_in, text)]
            text = text.replace(stand_in, opener)
        return text, sorted(ranges)
