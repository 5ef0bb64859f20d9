"""The ways to write a string's characters: as they are, or with JSON's or Python's escapes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ..patterns import Characters, characters, without
from .numbers import digit_range

_SHORT = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f", "\\": r"\\", '"': '"'}


@dataclass(frozen=True)
class Quoting:
    """A kind of string. One with no `quote` has no escapes either."""

    quote: str = ""
    python: bool = False

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def spell(self, allowed: Characters) -> str:
        """A lexeme's body for one of these characters, in each of its spellings."""
        if not self.quote:
            return f"/{_class(allowed)}/"
        raw = without(allowed, characters(self.quote + "\\"))
        raw = raw if self.python else without(raw, ((0, 31),))
        short = _SHORT | ({"/": r"\/"} if self.quote == '"' else {})
        short |= {"'": "'", "\a": "a", "\v": "v"} if self.python else {}
        escapes = [name for one, name in short.items() if not without(characters(one), allowed)]
        escapes += [f"u{code}" for code in _codes(allowed, 0, 0xFFFF, 4)]
        escapes += [pair for ends in _clipped(allowed, 0x10000, 0x10FFFF) for pair in _pairs(*ends)]
        if self.python:
            escapes += [f"x{code}" for code in _codes(allowed, 0, 0xFF, 2)]
            escapes += [f"U{code}" for code in _codes(allowed, 0, 0x10FFFF, 8)]
        escaped = rf"\\(?:{'|'.join(escapes)})"
        return f"/{_class(raw)}|{escaped}/" if raw else f"/{escaped}/"


RAW, JSON = Quoting(), Quoting('"')


def _class(allowed: Characters) -> str:
    ranges = (
        rf"\x{{{low:x}}}" + (rf"-\x{{{high:x}}}" if high > low else "") for low, high in allowed
    )
    return f"[{''.join(ranges)}]"


def _clipped(allowed: Characters, first: int, last: int) -> Characters:
    return without(allowed, ((-1, first - 1), (last + 1, 0x110000)))


def _codes(allowed: Characters, first: int, last: int, width: int) -> list[str]:
    return [digit_range(low, high, width, 16) for low, high in _clipped(allowed, first, last)]


def _pairs(low: int, high: int) -> Iterator[str]:
    """The surrogate pairs of a range: its first block of 1,024, whole blocks, and its last."""
    while low <= high:
        whole_blocks = low % 1024 == 0 and high - low >= 1023
        end = (high + 1) // 1024 * 1024 - 1 if whole_blocks else min(high, low | 1023)
        lead = digit_range(0xD7C0 + (low >> 10), 0xD7C0 + (end >> 10), 4, 16)
        yield rf"u{lead}\\u{digit_range(0xDC00 + low % 1024, 0xDC00 + end % 1024, 4, 16)}"
        low = end + 1
