"""Finds out whether a prompt is typed or piped in."""

import os
import select
import stat
import sys

from ..config.text import read_text_or_pipe
from . import say

_PIPE_PATIENCE_SECONDS = 0.1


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
    return read_text_or_pipe("-")
