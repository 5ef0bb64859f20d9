"""RWKV's "World" tokenizer: at each byte, the longest token that matches."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import InputError
from llamaloom.hookspecs import Vocabulary

from .base import WordTokenizer, to_bytes
from .compiled import Algorithm, Encoder, Table
from .cutting import Cutter
from .packing import Packed, pack

# Tokens are spelled as Python prints bytes. Here bytes are held as Latin-1 text.
_ESCAPE = re.compile(r"\\(x[0-9A-Fa-f]{2}|.?)", re.DOTALL)
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r"}


class RwkvTokenizer(WordTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, bos=None, eos=None, adds_bos=False)
        self._unknown = vocabulary.token_id("unknown")
        self._ids = {
            text if text.isascii() and "\\" not in text else self._unescape(text): token
            for text, token in self._ids.items()
        }
        self._longest = {text[:3]: len(text) for text in sorted(self._ids, key=len)}
        """The length of the longest token that starts with these three bytes."""
        self._spellings = pack(self._ids)
        self._cutter = Cutter(self._spellings)

    def _split(self, texts: Sequence[str]) -> list[list[str]]:
        return [[_as_latin1(text)] for text in texts]

    def _encode_word(self, word: str) -> list[int]:
        ids, tokens, start = self._ids, [], 0
        while start < len(word):
            symbol = word[start : start + self._longest.get(word[start : start + 3], 2)]
            while symbol and symbol not in ids:
                symbol = symbol[:-1]
            if symbol:
                tokens.append(ids[symbol])
            elif self._unknown is not None:
                tokens.append(self._unknown)
            else:
                raise self._no_token(ord(word[start]))
            start += len(symbol) or 1
        return tokens

    def _compile(self) -> Encoder:
        ids = Table(self._spellings, np.fromiter(self._ids.values(), np.int32), prefixes=True)
        return Encoder(Algorithm.RWKV, ids, unknown=self._unknown)

    def _pack_words(self, texts: Sequence[str]) -> tuple[Packed, NDArray[np.int64]]:
        # Compiled, matching a word again is quicker than cutting it out.
        return pack([*map(_as_latin1, texts)]), np.arange(len(texts) + 1)

    def _encode_batch(self, texts: Sequence[str], encoder: Encoder) -> list[NDArray[np.int32]]:
        batch = super()._encode_batch(texts, encoder)
        for tokens in batch:
            if tokens.min() < 0:
                raise self._no_token(~int(tokens[tokens < 0][0]))
        return batch

    def _no_token(self, byte: int) -> InputError:
        return InputError(
            f"{self.vocabulary.source} has no token for the byte {byte:#04x}, "
            "and no unknown token. Remove that byte from the text."
        )

    def _decode(self, spelling: str) -> bytes:
        return self._unescape(spelling).encode("latin-1")

    def _unescape(self, spelling: str) -> str:
        def replace(match: re.Match[str]) -> str:
            code = match[1]
            if code in ("", "x"):
                raise self.vocabulary.error("tokens", f"has a broken escape in {spelling[:40]!r}")
            return chr(int(code[1:], 16)) if len(code) == 3 else _CONTROLS.get(code, code)

        return _ESCAPE.sub(replace, _as_latin1(spelling))


def _as_latin1(text: str) -> str:
    return text if text.isascii() else to_bytes(text).decode("latin-1")
