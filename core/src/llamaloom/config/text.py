"""Reads text files in the encodings that people save them in."""

import codecs
import os
import sys
from pathlib import Path

from ..errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return decode_text(Path(path).read_bytes(), source=os.fspath(path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def read_text_or_pipe(name: str) -> str:
    """`-` is standard input."""
    if name == "-":
        return decode_text(sys.stdin.buffer.read(), source="Standard input")
    return read_text(name)


def marked_encoding(start: bytes) -> str | None:
    """The one that a byte-order mark names, if that is not UTF-8."""
    return next((name for mark, name in _MARKS if start.startswith(mark)), None)


def decode_text(data: bytes, *, source: str) -> str:
    """With Unix's line breaks, and without the final one."""
    encoding = marked_encoding(data) or "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{source} is not {encoding.removesuffix('-sig').upper()} text: byte {error.start} is "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{source} has NUL bytes: it is binary, or UTF-16. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n")
