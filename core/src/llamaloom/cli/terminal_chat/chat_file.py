"""The file of `/save` and `/load`: JSON, with the messages in OpenAI's form."""

import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...errors import InputError
from ...system.files import copy_permissions
from ...system.text import read_text
from ..dialogue import Message, Turn

FORMAT, VERSION = "llamaloom-chat", 1
MAX_BYTES = 256 << 20


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _Url(_Strict):
    url: str = Field(pattern="^data:")
    """A saved chat may come from anyone, so it names no file to read and no host to ask."""


class _ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: _Url


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Question(_Strict):
    role: Literal["user"]
    content: str | list[Annotated[_TextPart | _ImagePart, Field(discriminator="type")]]


class _Answer(_Strict):
    role: Literal["assistant"]
    content: str
    reasoning_content: str | None = None


class _System(_Strict):
    role: Literal["system"]
    content: str


class _Contents(_Strict):
    format: str
    version: int
    model: str
    settings: dict[str, Any]
    messages: list[Annotated[_System | _Question | _Answer, Field(discriminator="role")]]


class SavedChat:
    """A chat that was read from a file."""

    def __init__(self, path: Path) -> None:
        try:
            contents = _Contents.model_validate(_read(path))
        except ValidationError as error:
            problem = max(error.errors(), key=lambda one: len(one["loc"]))
            place = problem["loc"]  # After a message's index come its role and then its key.
            where = ".".join(map(str, place[:2] + place[3:4]))
            raise InputError(f"{path} is damaged at {where}: {problem['msg']}.") from None
        self.model, self.settings = contents.model, contents.settings
        messages = [message.model_dump(exclude_none=True) for message in contents.messages]
        opens = bool(messages) and messages[0]["role"] == "system"
        self.system: str | None = messages.pop(0)["content"] if opens else None
        if [one["role"] for one in messages] != ["user", "assistant"] * (len(messages) // 2):
            raise InputError(f"{path} is damaged: each message of the user must have one answer.")
        self.turns = list(map(Turn, messages[::2], messages[1::2]))


def check_replaceable(path: Path) -> None:
    """Refuse an existing file that is not a saved chat."""
    try:
        SavedChat(path)
    except InputError as error:
        raise InputError(f"{error} It is not overwritten: choose another name.") from None


def save_chat(path: Path, model: str, settings: dict[str, Any], messages: list[Message]) -> None:
    """Write the file whole or not at all. A new one is for its owner alone."""
    contents = {"format": FORMAT, "version": VERSION, "model": model, "settings": settings}
    text = json.dumps(contents | {"messages": messages}, ensure_ascii=False, indent=2)
    if len(data := f"{text}\n".encode(errors="replace")) > MAX_BYTES:
        raise InputError(f"The chat is larger than {MAX_BYTES >> 20} MiB, and cannot be saved.")
    target = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".llamaloom-", dir=target.parent) as folder:
            (partial := Path(folder, "chat")).touch(0o600)
            partial.write_bytes(data)
            copy_permissions(target, partial)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None


def read_limited(path: Path, max_bytes: int) -> str:
    """A regular file's text. A device or a pipe might never end."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file.")
    if os.path.exists(path) and os.path.getsize(path) > max_bytes:
        raise InputError(f"{path} is larger than {max_bytes >> 20} MiB.")
    return read_text(path)


def _read(path: Path) -> Any:
    text = read_limited(path, MAX_BYTES)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a saved chat: it is not JSON ({error}).") from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(f'{path} is not a saved chat: its "format" is not "{FORMAT}".')
    if (version := contents.get("version")) != VERSION:
        raise InputError(
            f"{path} is a chat of version {version!r:.20}, and this llamaloom reads {VERSION}. "
            "If a newer one wrote it, upgrade."
        )
    return contents
