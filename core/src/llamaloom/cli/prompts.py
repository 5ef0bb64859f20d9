"""Reads prompts from files and pipes."""

import os
import select
import stat
import sys

from ..config import text
from . import say

_PIPE_PATIENCE_SECONDS = 0.1


def read_text(name: str) -> str:
    """A file's text, or that of standard input for `-`, without its final line break."""
    if name == "-":
        return text.decode_text(sys.stdin.buffer.read(), source="Standard input")
    return text.read_text(name)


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
