"""The slash commands of the terminal chat."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prompt_toolkit.completion import NestedCompleter, PathCompleter, WordCompleter
from pydantic import BaseModel

from ...api.model_spec import sampling_models
from ...config.chat import TemplateOptions
from ...config.validation import check_keys
from ...errors import InputError, did_you_mean
from ..dialogue import Dialogue, Message, image_url
from .chat_file import SavedChat, check_replaceable, read_limited, save_chat
from .display import TerminalDisplay
from .editor import Editor, unquoted

MAX_FILE_BYTES = 8 << 20
_KEYS = [
    ('Alt-Enter, or """', "start a new line, or a message of several"),
    ("Up, Ctrl-R, Tab", "earlier messages, search them, complete"),
    ("Ctrl-C", "stop the answer"),
]


class Commands:
    """Runs commands on a dialogue. `/bye` raises EOFError, as Ctrl-D does."""

    def __init__(self, dialogue: Dialogue, display: TerminalDisplay, editor: Editor) -> None:
        self._dialogue, self._display, self._editor = dialogue, display, editor
        self._own_file: str | None = None
        """Where this conversation was last saved or loaded, which /save replaces unasked."""
        models: list[type[BaseModel]] = [*sampling_models(), TemplateOptions]
        self._options = [name for model in models for name in model.model_fields]
        self._table: dict[str, tuple[Callable[..., None], str, str]] = {
            "/system": (self._system, "[TEXT|off]", "show, set or remove the system message"),
            "/set": (self._set, "[NAME VALUE]", "show or set options: temperature 0.2, timings on"),
            "/file": (self._file, "PATH", "attach a text file to the next message"),
            "/image": (self._image, "PATH", "attach an image to the next message"),
            "/retry": (dialogue.retry, "", "answer the last message again"),
            "/undo": (self._undo, "", "take back the last message, or the attachments"),
            "/clear": (self._clear, "", "start a new conversation"),
            "/save": (self._save, "PATH", "write the conversation to a file"),
            "/load": (self._load, "PATH", "go on with a saved conversation"),
            "/history": (self._history, "[on|off]", "keep what you type between runs, or erase it"),
            "/help": (self._help, "", "show this list (also /?)"),
            "/bye": (self._bye, "", "quit (also /exit and Ctrl-D)"),
        }
        paths = PathCompleter(expanduser=True)
        self.completer = NestedCompleter(
            {name: paths if row[1] == "PATH" else None for name, row in self._table.items()}
            | {"/set": WordCompleter([*self._options, "timings"])}
        )

    def run(self, name: str, argument: str) -> None:
        name = {"/?": "/help", "/exit": "/bye"}.get(name, name)
        if name not in self._table:
            raise InputError(
                f"{name} is not a command.{did_you_mean(name, self._table)} /help lists them. "
                "To send it to the model, put a space before it."
            )
        action, usage, _ = self._table[name]
        if usage == "PATH":
            if not argument:
                raise InputError(f"Write a path after {name}.")
            action(_typed_path(argument))
        elif usage:
            action(argument)
        elif argument:
            raise InputError(f"{name} takes nothing after it.")
        else:
            action()

    def _help(self) -> None:
        rows = [(f"{name} {usage}", summary) for name, (_, usage, summary) in self._table.items()]
        self._display.columns(rows + _KEYS)

    def _bye(self) -> None:
        raise EOFError

    def _undo(self) -> None:
        self._display.note(f"removed {self._dialogue.undo()}")

    def _clear(self) -> None:
        self._dialogue.clear()
        self._own_file = None
        self._display.note("started a new conversation")

    def _system(self, text: str) -> None:
        if text:
            self._dialogue.system = None if text == "off" else unquoted(text)
        system = self._dialogue.system
        self._display.note("no system message" if system is None else f"system message: {system}")

    def _history(self, word: str) -> None:
        history = self._editor.history
        if word:
            history.keep(_switch("history", word))
        kept = f"what you type is kept in {history.path}; /history off erases it"
        self._display.note(kept if history.kept else "nothing that you type is kept on disk")

    def _set(self, argument: str) -> None:
        dialogue = self._dialogue
        if not argument:
            self._display.columns((name, str(value)) for name, value in self._values().items())
            return
        argument = argument.removeprefix("parameter ").lstrip()  # As it is written in Ollama.
        name, text = [*re.split(r"\s*=\s*|\s+", argument, maxsplit=1), ""][:2]
        name = name.lstrip("-").replace("-", "_")
        if name not in (known := [*self._options, "timings"]):
            raise InputError(
                f"{name} is not an option.{did_you_mean(name, known)} Write /set NAME VALUE. "
                "/set alone lists the names."
            )
        if text and name == "timings":
            dialogue.timed = _switch(name, text)
        elif text:
            others = {key: value for key, value in dialogue.settings.items() if key != name}
            dialogue.configure(others | ({} if text == "default" else {name: _value(name, text)}))
        self._display.note(f"{name} is {self._values()[name]}")

    def _values(self) -> dict[str, Any]:
        """Each option's value, whether it comes from /set, a flag or the model."""
        params, values = self._dialogue.params, dict[str, Any]()
        for options in params.sampling.options, params.chat, *params.sampling.samplers:
            values |= dict(options or ())
        values = {name: values.get(name) for name in self._options}
        words = {"None": "not set", "True": "on", "False": "off"}
        values["timings"] = self._dialogue.timed
        return {name: words.get(repr(value), value) for name, value in values.items()}

    def _file(self, path: str) -> None:
        text, model = read_limited(Path(path), MAX_FILE_BYTES), self._dialogue.model
        if not text.strip():
            raise InputError(f"{path} is empty.")
        model.check_length(tokens := model.encode(text, special=False), what=path, spare=1)
        fence = "`" * max(3, max(map(len, re.findall("`+", text)), default=0) + 1)
        self._dialogue.documents.append(f"{Path(path).name}:\n{fence}\n{text}\n{fence}")
        self._display.note(f"{path} ({len(tokens):,} tokens) goes with the next message")

    def _image(self, source: str) -> None:
        self._dialogue.attach_image(source)
        self._display.note(f"{source:.200} goes with the next message")

    def _save(self, path: str) -> None:
        dialogue = self._dialogue
        if os.path.exists(path):
            check_replaceable(Path(path))
            known = os.path.realpath(path) == self._own_file
            if not (known or self._editor.confirm("That file holds another chat. Replace it?")):
                self._display.note("not saved")
                return
        messages = dialogue.messages(dialogue.turns)
        save_chat(Path(path), dialogue.model.file.path.name, dict(dialogue.settings), messages)
        self._own_file = os.path.realpath(path)
        self._display.note(f"saved {len(messages)} messages to {path}")

    def _load(self, path: str) -> None:
        dialogue, saved = self._dialogue, SavedChat(Path(path))
        for turn in saved.turns:
            for part in _parts(turn.question):
                if "image_url" in part:
                    if dialogue.model.vision_encoder is None:
                        raise InputError(f"{path} has images, which need an encoder (--mmproj).")
                    image_url(part["image_url"]["url"])  # A bad one would fail every message.
        check_keys(saved.settings, self._options, prefix=f"{path}: settings.")
        dialogue.configure(saved.settings)
        dialogue.clear()
        dialogue.system, dialogue.turns = saved.system, saved.turns
        self._own_file = os.path.realpath(path)
        for question, answer in saved.turns:
            asked = " ".join(part.get("text", "[image]") for part in _parts(question))
            self._display.recall(asked, answer["content"])
        count = len(dialogue.messages(saved.turns))
        self._display.note(f"loaded {count} messages of a chat with {saved.model}")
        if saved.system is not None:
            self._system("")
        for name in saved.settings:
            self._set(name)


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"text": content}] if isinstance(content, str) else list(content)


def _switch(name: str, word: str) -> bool:
    if word not in ("on", "off"):
        raise InputError(f"{name} is on or off, not {word!r:.40}.")
    return word == "on"


def _value(name: str, text: str) -> Any:
    """A list, an object or a quoted text is JSON. Anything else is read as a flag's value is."""
    if text[0] in '[{"' and name not in ("regex", "grammar"):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _typed_path(text: str) -> str:
    """A terminal quotes a file that is dropped on it, or puts backslashes into its name."""
    if "\0" in text:
        raise InputError("A path cannot have a NUL character.")
    if text[0] in "'\"" and text[0] == text[-1] and text[1:-1]:
        text = text[1:-1]
    elif os.name == "posix":
        text = re.sub(r"\\(\W)", r"\1", text)
    return os.path.expanduser(text)
