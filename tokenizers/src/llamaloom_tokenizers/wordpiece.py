"""BERT's WordPiece. GGUF marks the pieces that start a word, and not those that continue one."""

import re
import string
import unicodedata
from collections.abc import Iterable, Sequence

from llamaloom.hookspecs import Vocabulary

from .base import SPACE, WordTokenizer

_LONGEST_WORD = 100  # As in transformers, a longer one is unknown.
_NOT_ASCII = re.compile("([^\0-\x7f]+)")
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
        self._table = _Table(lowercase, vocabulary.setting("normalizer.strip_accents", lowercase))

    def _split(self, texts: Sequence[str]) -> Iterable[Iterable[str]]:
        return (self._table.apply(text).split() for text in texts)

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


class _Table(dict[int, str]):
    """What each character becomes, with spaces around one that is a word by itself."""

    def __init__(self, lowercase: bool, strip_accents: bool) -> None:
        self._lowercase, self._strip_accents = lowercase, strip_accents
        self._unspaced = {code: self[code].strip(" ") or self[code] or None for code in range(128)}

    def apply(self, text: str) -> str:
        """The same as `translate`, which is fast only from one ASCII character to another."""
        parts = [text] if text.isascii() else _NOT_ASCII.split(text)
        if len(text) < 300 * len(parts):
            return text.translate(self)
        parts[::2] = [part.translate(self._unspaced) for part in parts[::2]]
        parts[1::2] = [part.translate(self) for part in parts[1::2]]
        text = "".join(parts)
        for mark in string.punctuation:
            text = text.replace(mark, f" {mark} ")
        return text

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
