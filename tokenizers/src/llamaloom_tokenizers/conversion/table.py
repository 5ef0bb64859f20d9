"""The vocabulary being converted, with one token for each row of the embedding."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from llamaloom.errors import ConversionError
from llamaloom.hookspecs import TokenKind

# Checkpoints often fail to mark these as special, and llama.cpp does it for them.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>")
_NO_SCORE = -10000.0


def unsupported(path: Path, what: str) -> ConversionError:
    """The error for a tokenizer that GGUF cannot express exactly."""
    return ConversionError(
        f"{path} has {what}, which llamaloom cannot convert: another in its place would split "
        "text wrongly. Use a GGUF file of this model."
    )


class TokenTable:
    """Each token's text, kind and score, by its id."""

    def __init__(self, size: int, folder: Path) -> None:
        self.size = size
        self.has_scores = False
        self.raw_spaces = False
        """Set it if the tokenizer looks for added tokens before it turns spaces into `▁`."""
        self._folder = folder
        self._texts = [f"[PAD{id}]" for id in range(size)]
        self._kinds = [TokenKind.UNUSED] * size
        self._scores = [_NO_SCORE] * size

    def put(self, id: int, text: str, kind: TokenKind, score: float | None = None) -> None:
        """Enter a token of the tokenizer's own model."""
        if type(id) is not int or id < 0 or not isinstance(text, str):
            raise ValueError(f"the token {text!r} has the id {id!r}")
        if id >= self.size:
            raise ConversionError(
                f"The tokenizer in {self._folder} has a token with the id {id}, but vocab_size in "
                f"config.json is {self.size}. Check that all the files are of one model."
            )
        text.encode()  # JSON can spell lone surrogates, and the writer cannot.
        self._texts[id], self._kinds[id] = text, kind
        if score is not None:
            self.has_scores, self._scores[id] = True, score

    def add(self, id: int, text: str, *, special: bool) -> None:
        """Enter a token that is matched as a whole, before the model sees the text."""
        if id >= self.size:  # Fine-tunes add a padding token and no row for it.
            return
        kind = self._kinds[id]
        if kind in (TokenKind.UNKNOWN, TokenKind.BYTE) or (
            kind is TokenKind.CONTROL and self._texts[id] == text
        ):
            self.put(id, text, kind)
        elif special or _LOOKS_SPECIAL.fullmatch(text):
            self.put(id, text, TokenKind.CONTROL)
        else:
            self.put(id, text, TokenKind.USER_DEFINED)

    def find(self, text: str) -> int | None:
        return self._texts.index(text) if text in self._texts else None

    def to_gguf(self) -> dict[str, Any]:
        # User-defined tokens are looked for in the raw text, where a space is still a space.
        texts = [
            text.replace("▁", " ") if self.raw_spaces and kind is TokenKind.USER_DEFINED else text
            for text, kind in zip(self._texts, self._kinds, strict=True)
        ]
        text, count = Counter(texts).most_common(1)[0]
        if count > 1:
            raise ConversionError(
                f"The tokenizer files in {self._folder} give the token {text!r} {count} different "
                "ids. Check that all the files are of one model."
            )
        keys = {"tokens": texts, "token_type": [int(kind) for kind in self._kinds]}
        return keys | {"scores": self._scores} if self.has_scores else keys
