"""Images in messages, and their places in a prompt.

An image goes through the template as a random marker, so no user's text can stand for one. In
the prompt, the marker is then replaced by the texts and tiles of the image's layout.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..errors import InputError, UnsupportedError, warn
from ..hookspecs import Message

MARK, _TILE_MARK = (str(10**39 + secrets.randbits(128)) for _ in range(2))
_BASE64 = re.compile(r"[A-Za-z0-9+/\n]{64,}=*\n?")
IMAGE_PARTS = ("image", "image_url", "input_image")
"""The types of the content parts that hold an image."""
TILE = -1
"""The token that stands for all of a tile."""
Layout = Sequence[object]
"""Texts, which may spell control tokens, and anything else for a tile."""


def take_images(messages: Any) -> tuple[Any, list[tuple[str, Any]]]:
    """A copy of the messages with a marker for each image, and each image's place and source."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        return messages, []
    copies, found = list(messages), []
    for index, message in enumerate(copies):
        if isinstance(message, Mapping) and message.get("images"):
            message = _from_ollama(message)
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            parts = list(message["content"])
            for number, part in enumerate(parts):
                where = f"messages[{index}]['content'][{number}]"
                if (source := _source(part, where)) is not None:
                    found.append((f"The image of {where}", source))
                    parts[number] = {"type": "text", "text": MARK}
            copies[index] = {**message, "content": parts}
    return copies, found


def _from_ollama(message: Mapping[str, Any]) -> dict[str, Any]:
    """Move the images of Ollama's message, which are often bare base64, into its content."""
    copy = dict(message)
    images, content = copy.pop("images"), copy.get("content") or []
    parts = [
        {"type": "image", "data" if _BASE64.fullmatch(str(one)) else "image": one}
        for one in (images if isinstance(images, list | tuple) else [images])
    ]
    return copy | {"content": [*parts, *(content if isinstance(content, list) else [content])]}


def _source(part: Any, where: str) -> Any:
    """A part's image, in the form of OpenAI, Anthropic or transformers. None if it has none."""
    if isinstance(part, bytes | os.PathLike) or hasattr(part, "getbands"):
        return part
    if not isinstance(part, Mapping) or part.get("type") not in IMAGE_PARTS:
        return None
    inner = part.get("image_url") or part.get("source")
    fields = {**part, **inner} if isinstance(inner, Mapping) else {"url": inner, **part}
    if fields.get("detail") not in (None, "auto"):
        warn("detail has no effect: the model's own rules size an image.")
    for key in "url", "image", "path", "data", "base64":
        if (source := fields.get(key)) is not None:
            return f"data:;base64,{source}" if key in ("data", "base64") else source
    if fields.get("file_id"):
        raise UnsupportedError(f"{where} names a stored file: not supported. Give a data URL.")
    raise InputError(f"{where} is an image with no url. Give a data URL.")


def as_parts(content: str | list[Message]) -> list[Message]:
    """The content with a part for each image, as the templates of transformers take it."""
    parts: list[Message] = []
    for text in [content] if isinstance(content, str) else [part["text"] for part in content]:
        for number, piece in enumerate(text.split(MARK)):
            parts += [{"type": "image"}] if number else []
            parts += [{"type": "text", "text": piece}] if piece else []
    return parts or [{"type": "text", "text": ""}]


def encode_around(
    text: str, layouts: Sequence[Layout], encode: Callable[[str], list[int]]
) -> list[int]:
    """Tokenize a prompt with images. A layout's texts join their neighbours, as in transformers."""
    first, *pieces = text.split(MARK)
    if len(pieces) != len(layouts):
        raise InputError(
            f"There are {len(layouts)} images, and the prompt has places for {len(pieces)}. A chat "
            "template may show images only in the user's messages."
        )
    for layout, after in zip(layouts, pieces, strict=True):
        first += "".join(part if isinstance(part, str) else _TILE_MARK for part in layout) + after
    return [token for piece in first.split(_TILE_MARK) for token in (TILE, *encode(piece))][1:]
