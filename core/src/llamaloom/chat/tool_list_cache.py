"""Spares a chat with many tools from rendering and tokenizing them again for every request.

Such a chat is rendered with a stand-in for most of its tools. Its prompt then differs from the real
one only in a head that ends after the list of tools, which is swapped for the cached real head.
"""

import itertools
from collections.abc import Callable

from ..hookspecs import Message, Tokenizer
from .images import TILE
from .messages import as_json, read_tools

MIN_TOOLS = 32
_MAX_ENTRIES = 8
_OVERLAP = 8  # Both heads end in the same tokens, so what follows is tokenized alike.
_NAME = "standinforalltools"
_STAND_IN = list(read_tools([{"name": _NAME}]).values())


class ToolListCache:
    """The heads of the latest prompts: with a few of their tools, and with all."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._heads: dict[object, tuple[list[int], list[int]]] = {}

    def encode(
        self,
        messages: list[Message],
        tools: list[Message],
        encode: Callable[[list[Message]], list[int]],
        settings: object,
    ) -> list[int]:
        """What `encode` gives for the tools. `settings` is all else that it depends on."""
        if len(tools) < MIN_TOOLS:
            return encode(tools)
        # A template may look a tool up to write a call of it.
        called = {call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}
        few = [*(tool for tool in tools if tool["function"]["name"] in called), *_STAND_IN]
        key, short = (as_json([tools, few]), settings), encode(few)
        if (heads := self._heads.get(key)) and short[: len(heads[0])] == heads[0]:
            rest = short[len(heads[0]) :]
            # Some templates list the tools again, before a later message.
            if _NAME.encode() not in b"".join(self._tokenizer.piece(t) for t in rest if t != TILE):
                return heads[1] + rest
        whole = encode(tools)
        pairs = zip(reversed(short), reversed(whole), strict=False)
        same = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if (size := same - _OVERLAP) >= 0:
            kept = [entry for entry in self._heads.items() if entry[0] != key]
            new = key, (short[: len(short) - size], whole[: len(whole) - size])
            self._heads = dict([*kept, new][-_MAX_ENTRIES:])
        return whole
