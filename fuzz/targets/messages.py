"""A chat's messages and tools, in every chat format."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from llamaloom.config.chat import ChatOptions
from llamaloom.plugins import installed_plugins
from llamaloom_chat_formats.templates import ChatML, Llama2

from ._chats import MESSAGES, TOOLS, chat
from ._values import edited

MAX_BYTES = 32
_NAMES = installed_plugins().chat_formats.names
_TEMPLATES = [
    ChatML.source,
    Llama2.source,
    "<think>{{ [tools, messages] | tojson }}",
]
_KEYS = """role content type text tool_calls function_call function name arguments id tool_call_id
reasoning_content thinking parameters properties description tool_choice continue_final_message"""
_VALUES: list[Any] = [
    *("system", "user", "assistant", "tool", "function", "required", "none", "f", "{}", "<think>"),
    *MESSAGES,
    *(MESSAGES[1]["content"], MESSAGES[2]["tool_calls"], [{"name": "f"}] * 2, {"name": "f"}),
    {"role": "assistant", "content": "So"},
]
_chat = functools.cache(chat)


def seeds(folder: Path) -> Iterator[bytes]:
    return (bytes([n, t]) for n in range(len(_NAMES)) for t in range(len(_TEMPLATES)))


def run(data: bytes, folder: Path) -> None:
    form, template = data[:2].ljust(2)
    given = edited({"messages": MESSAGES, "tools": TOOLS}, data[2:], _KEYS.split(), _VALUES)
    known = {key: value for key, value in given.items() if key in ChatOptions.model_fields}
    try:
        options = ChatOptions(**known, tool_format=_NAMES[form % len(_NAMES)])
    except pydantic.ValidationError:  # A request turns it into an InputError.
        return
    _chat(_TEMPLATES[template % len(_TEMPLATES)]).prepare(given.get("messages"), options)
