"""Reads prompts from files and pipes, in the encodings that people save them in."""

import codecs
import os
import select
import stat
import sys
from pathlib import Path

from ..errors import InputError
from . import say

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_PIPE_PATIENCE_SECONDS = 0.1


def read_text(name: str) -> str:
    """A file's text, or that of standard input for `-`, without its final line break."""
    source = "Standard input" if name == "-" else name
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise InputError(f"{source} cannot be read: {error.strerror}. Check the path.") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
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


def at_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def text_beside_prompt() -> str:
    """What is piped in although a prompt was given.

    Scripts and remote shells often hand on a pipe that nobody writes to, so this does not wait.
    """
    try:
        if sys.stdin is None or at_terminal():
            return ""
        is_file = stat.S_ISREG(os.fstat(sys.stdin.fileno()).st_mode)
        ready = is_file or bool(select.select([sys.stdin], [], [], _PIPE_PATIENCE_SECONDS)[0])
    except (OSError, ValueError):  # Windows cannot ask a pipe.
        ready = False
    if not ready:
        say("standard input has no data yet and is left out; add `-f -` to wait for it")
        return ""
    return read_text("-")
