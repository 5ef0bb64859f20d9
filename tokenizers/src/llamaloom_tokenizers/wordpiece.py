"""BERT's WordPiece. GGUF marks the pieces that start a word, and not those that continue one."""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from llamaloom.hookspecs import Vocabulary

from .base import SPACE, WordTokenizer
from .compiled import Algorithm, Encoder
from .packing import Packed, pack
from .translating import translated_words

_LONGEST_WORD = 100  # As in transformers, a longer one is unknown.
_IDEOGRAPHS = (
    (0x3400, 0x4DBF),
    (0x4E00, 0x9FFF),
    (0xF900, 0xFAFF),
    (0x20000, 0x2A6DF),
    (0x2A700, 0x2B81F),
    (0x2B920, 0x2CEAF),
    (0x2F800, 0x2FA1F),
)


class WordPieceTokenizer(WordTokenizer):
    adds_space = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, bos=vocabulary.token_id("cls", 101), eos=102, adds_bos=True)
        self.eos = vocabulary.token_id("seperator", self.eos)
        self.adds_eos = self.eos is not None
        self._unknown = vocabulary.token_id("unknown", 100) or 0
        lowercase = vocabulary.setting("normalizer.lowercase", True)
        self._map = _Table(lowercase, vocabulary.setting("normalizer.strip_accents", lowercase))

    def _split(self, texts: Sequence[str]) -> list[list[str]]:
        return [text.translate(self._map).split() for text in texts]

    def _encode_word(self, word: str) -> list[int]:
        if len(word) > _LONGEST_WORD:
            return [self._unknown]
        ids, tokens, rest, least = self._ids, [], SPACE + word, len(SPACE)
        while rest not in ids:
            end = len(rest) - 1
            while end > least and rest[:end] not in ids:
                end -= 1
            if end <= least:
                return [self._unknown]
            tokens.append(ids[rest[:end]])
            rest, least = rest[end:], 0
        tokens.append(ids[rest])
        return tokens

    def _compile(self) -> Encoder:
        ids = self._table(prefixes=True)
        return Encoder(Algorithm.WORDPIECE, ids, unknown=self._unknown, longest_word=_LONGEST_WORD)

    def _pack_words(self, texts: Sequence[str]) -> tuple[Packed, NDArray[np.int64]]:
        return translated_words(pack(texts), self._map)


class _Table(dict[int, str]):
    """What each character becomes, with spaces around one that is a word by itself."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents

    def __missing__(self, code: int) -> str:
        text = chr(code)
        if text not in "\t\n\r" and (
            text == "\ufffd" or unicodedata.category(text) in ("Cc", "Cf", "Co", "Cs")
        ):
            text = ""
        if self._strip_accents:
            parts = unicodedata.normalize("NFD", text)
            text = "".join(part for part in parts if unicodedata.category(part) != "Mn")
        ideograph = any(first <= code <= last for first, last in _IDEOGRAPHS)
        self[code] = result = "".join(
            f" {part} " if ideograph or _is_punctuation(part) else part
            for part in (text.lower() if self._lowercase else text)
        )
        return result


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
