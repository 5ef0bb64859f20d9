"""The chat of `llamaloom run` when both standard input and standard output are a terminal."""

import contextlib
import io
import sys
from typing import cast

from prompt_toolkit.application import create_app_session
from prompt_toolkit.output import create_output
from rich.console import Console

from ...errors import LlamaloomError
from ..dialogue import Dialogue
from .commands import Commands
from .display import TerminalDisplay
from .editor import COMMAND, Editor, type_ahead


def chat(dialogue: Dialogue, opening: str, *, once: bool, multiline: bool) -> None:
    """Answer `opening` if there is one, and then what the user types."""
    # sys.stdout would escape the libraries' own control sequences. The display escapes all text.
    terminal = cast(io.TextIOWrapper, sys.__stdout__)
    terminal.reconfigure(errors="replace")
    console = Console(file=terminal, markup=False, emoji=False, highlight=False)
    dialogue.display = display = TerminalDisplay(console)
    with create_app_session(output=create_output(terminal)), contextlib.suppress(EOFError):
        editor = Editor(multiline=multiline)
        commands = Commands(dialogue, display, editor)
        display.note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D quits.")
        if not editor.history.kept:
            display.note("/history on keeps what you type for later runs.")
        while True:
            try:
                typed = not opening
                text, opening = opening or editor.read(commands.completer), ""
                with type_ahead():
                    if typed and (command := COMMAND.fullmatch(text)):
                        commands.run(command["name"], command["argument"] or "")
                    elif text.strip():
                        dialogue.answer(editor.message(text) if typed else text)
                        if once and typed:
                            return
            except KeyboardInterrupt:
                display.note("/bye or Ctrl-D quits.")
            except LlamaloomError as error:
                display.error(str(error))
