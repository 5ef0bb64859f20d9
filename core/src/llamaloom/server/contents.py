"""Measures the text and finds the images in a request's JSON, before any of it is tokenized."""

from collections.abc import Iterator
from typing import Any

from ..chat.images import IMAGE_PARTS
from ..errors import ContextOverflowError

MIN_TEXT_LIMIT = 1 << 21
CHARACTERS_PER_TOKEN = 16
"""A generous mean. Prose has about four."""
_TOKEN_ID_WEIGHT = 4
_LISTS_OF_PARTS = ("messages", "input", "content", "output")


def check_text(value: Any, *, limit: int, context: int) -> None:
    """Refuse a prompt that is far too long, since tokenizing takes 50 bytes for each character.

    A `limit` of 0 follows the model's context.
    """
    left = limit = limit or max(MIN_TEXT_LIMIT, CHARACTERS_PER_TOKEN * context)
    for item in _values(value):
        if (left := left - (len(item) if isinstance(item, str) else _TOKEN_ID_WEIGHT)) < 0:
            raise ContextOverflowError(
                f"The text has more than {limit:,} characters (--max-text), and the context holds "
                f"{context:,} tokens. Shorten it."
            )


def has_images(value: Any) -> bool:
    """Whether a request has an image in the form of any API. Tools and schemas hold none."""
    if isinstance(value, list):
        return any(map(has_images, value))
    if not isinstance(value, dict):
        return False
    if value.get("type") in IMAGE_PARTS or value.get("images") or value.get("multimodal_data"):
        return True
    inner = [part for name in _LISTS_OF_PARTS if isinstance(part := value.get(name), list)]
    return has_images([*inner, value.get("prompt")])


def _values(value: Any) -> Iterator[Any]:
    """Every key and scalar."""
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _values(item)
    else:
        yield value
