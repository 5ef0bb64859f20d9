"""From bytes to lines, in the encodings that people save files in."""

import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ...config.text import marked_encoding
from ...errors import InputError

LONGEST_LINE = 16 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
# In a Latin alphabet, most letters of a word are ASCII.
_OTHER_ALPHABET = re.compile("[\udcc0-\udcff]{5}")


def named_encoding(start: bytes, given: str | None) -> str | None:
    """None if it is UTF-8 or Windows-1252, which only the whole text can tell."""
    if given:
        return given
    if marked := marked_encoding(start):
        return marked
    even, odd = start[:512:2].count(0), start[1:512:2].count(0)
    if 8 * abs(even - odd) > len(start[:512]):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def read_lines(
    file: BinaryIO, encoding: str | None, name: str, tell: Callable[[str], None]
) -> Iterator[str]:
    """Each line break is a line feed. The file stays open."""
    errors = "strict" if encoding else "surrogateescape"
    text, number = io.TextIOWrapper(file, encoding or "utf-8", errors), 0
    first: dict[str, int] = {}  # The first line that only this encoding explains.
    try:
        while line := text.readline(LONGEST_LINE + 1):
            where = f"{name}, line {(number := number + 1)}"
            if len(line) > LONGEST_LINE:
                raise InputError(f"{where} has over {LONGEST_LINE:,} characters. Split it.")
            if "\0" in line:
                raise InputError(f"{where} has NUL bytes. If it is text, name its --encoding.")
            if not (encoding or line.isascii()):
                if (own := "Windows-1252" if _UNDECODED.search(line) else "UTF-8") != "UTF-8":
                    if not first:
                        tell(f"{where} is not UTF-8, so it is read as {own} (see --encoding)")
                    line = _from_windows(line, where)
                first.setdefault(own, number)
                if len(first) > 1:
                    raise InputError(
                        f"{name} mixes encodings: line {first['UTF-8']} is UTF-8, and line "
                        f"{first['Windows-1252']} is not. Mend the file, or name its --encoding."
                    )
            yield line.lstrip("\ufeff")  # Files that were joined have a mark each.
    except UnicodeError as error:
        raise InputError(
            f"{name} is not {encoding} text, at or after line {number + 1}: "
            f"{getattr(error, 'reason', error)}. Name its --encoding."
        ) from None
    finally:
        if not file.closed:
            text.detach()


def _from_windows(line: str, where: str) -> str:
    try:
        if not _OTHER_ALPHABET.search(line):
            return line.encode(errors="surrogateescape").decode("cp1252")
    except UnicodeError:
        pass
    raise InputError(
        f"{where} is neither UTF-8 nor Windows-1252. Name its --encoding, such as cp1251 or "
        "shift_jis, or save it as UTF-8."
    )
