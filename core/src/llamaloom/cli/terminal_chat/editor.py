"""The line editor of the terminal chat, and its history."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app_session
from prompt_toolkit.completion import Completer
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from ...errors import InputError, warn

COMMAND = re.compile(r"(?P<name>/(?:\w+|\?))(?:\s+(?P<argument>.*?))?\s*", re.DOTALL)
"""A path such as /etc/hosts is no command, nor is anything after a space."""
_QUOTES = '"""'


class OptInHistory(FileHistory):
    """Input history that goes to its file only if that exists. The file is the user's consent."""

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        self.path = Path(state, "llamaloom", "history")
        super().__init__(self.path)

    @property
    def kept(self) -> bool:
        return os.path.isfile(self.path)

    def keep(self, wanted: bool) -> None:
        """Make the file, which only its owner can read, or delete it."""
        try:
            if wanted:
                self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self.path.touch(0o600)
                self.path.chmod(0o600)
            else:
                self.path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"{self.path} cannot be changed: {error.strerror}.") from None

    def load_history_strings(self) -> Iterable[str]:
        try:
            return super().load_history_strings()
        except OSError as error:
            warn(f"{self.path} cannot be read: {error.strerror}.")
            return []

    def store_string(self, string: str) -> None:
        try:
            if self.kept:
                super().store_string(string)
        except OSError as error:
            warn(f"{self.path} cannot be written: {error.strerror}.")


class Editor:
    """Reads messages. With `multiline`, a message goes on until a line ends in a backslash."""

    def __init__(self, *, multiline: bool) -> None:
        self.history, self._multiline = OptInHistory(), multiline
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        self._session = PromptSession[str](
            [("bold", "> ")],
            multiline=True,
            prompt_continuation=". ",
            history=self.history,
            key_bindings=keys,
            complete_while_typing=False,
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
        )

    def read(self, completer: Completer) -> str:
        return self._session.prompt(completer=completer)

    def message(self, text: str) -> str:
        """What was typed, without the marks that ended it. Pasted code keeps its indentation."""
        text = unquoted(text.removesuffix("\\") if self._multiline else text)
        return text.strip("\n").rstrip() if "\n" in text else text.strip()

    def confirm(self, question: str) -> bool:
        return PromptSession[str](f"{question} [y/N] ").prompt().strip().lower() in ("y", "yes")

    def _enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        command = COMMAND.fullmatch(buffer.text)
        text = (command["argument"] or "") if command else buffer.text
        open_quotes = text.startswith(_QUOTES) and text.count(_QUOTES) == 1
        if open_quotes or (self._multiline and not command and not text.endswith("\\")):
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()


def unquoted(text: str) -> str:
    """The text within triple quotes, if they enclose all of it."""
    match text.rstrip().split(_QUOTES):
        case ["", inner, ""]:
            return inner.strip("\n")
    return text


@contextlib.contextmanager
def type_ahead() -> Iterator[None]:
    """Keep what is typed or pasted for the next prompt. Its echo would displace the answer."""
    if sys.platform == "win32":  # Its console echoes only during a read.
        yield
    else:
        import termios

        output, before = get_app_session().output, termios.tcgetattr(sys.stdin)
        quiet = termios.tcgetattr(sys.stdin)
        quiet[3] &= ~(termios.ECHO | termios.ICANON)
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
            output.enable_bracketed_paste()
            output.flush()
            yield
        finally:
            output.disable_bracketed_paste()
            output.flush()
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
