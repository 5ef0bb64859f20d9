"""Byte-level BPE, as in GPT-2, Llama 3 and Qwen."""

from collections.abc import Sequence
from typing import Any

from llamaloom.hookspecs import TokenKind, Vocabulary

from .base import WordTokenizer, to_bytes
from .compiled import Algorithm, Encoder
from .composing import compose
from .gemma4 import VARIANTS, Gemma4Tokenizer
from .merging import compiled_ranks, merge, merge_ranks
from .pretokenizers import find_pretokenizer
from .roles import tokens_of_kind

# Tokens are spelled with one visible character for each byte. A byte that is visible in Latin-1
# stands for itself, and the others take the code points from 256 up.
_INVISIBLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_ALPHABET = [chr(256 + _INVISIBLE.index(b) if b in _INVISIBLE else b) for b in range(256)]
_BYTES = {character: byte for byte, character in enumerate(_ALPHABET)}

# llama.cpp's choice of BOS and EOS for a file that names none. It is Falcon's <|endoftext|>.
_DEFAULT_END = 11


def spell(data: bytes) -> str:
    """Bytes as a byte-level vocabulary writes them."""
    return data.decode("latin-1").translate(_ALPHABET)


class BytePairTokenizer(WordTokenizer):
    def __new__(cls, vocabulary: Vocabulary) -> Any:
        # Some files that say gpt2 merge characters and not bytes, which only `pre` tells.
        if variant := VARIANTS.get(vocabulary.setting("pre", "")):
            return Gemma4Tokenizer(vocabulary, variant, _DEFAULT_END)
        return super().__new__(cls)

    def __init__(self, vocabulary: Vocabulary) -> None:
        rules = find_pretokenizer(vocabulary)
        bos = _DEFAULT_END if rules.has_bos else None
        super().__init__(vocabulary, bos=bos, eos=_DEFAULT_END, adds_bos=rules.adds_bos)
        self._rules = rules
        self._composes = vocabulary.setting("normalizer.nfc", False)
        merges = vocabulary.strings("merges")
        if not merges and _needs_merges(vocabulary):
            raise vocabulary.error("merges", "is missing")
        if vocabulary.setting("metaspace.prepend_scheme", "never") != "never":
            raise vocabulary.error("metaspace.prepend_scheme", "does not apply to byte-level BPE")
        self._ranks = merge_ranks(merges)

    def _split(self, texts: Sequence[str]) -> list[list[str]]:
        return [self._rules.split(compose(text) if self._composes else text) for text in texts]

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        spelling = spell(to_bytes(word))
        if self._rules.ignore_merges and spelling in ids:
            return [ids[spelling]]
        tokens = []
        for symbol in merge(spelling, self._ranks, " "):
            if symbol in ids:
                tokens.append(ids[symbol])
            else:
                # As in llama.cpp, a byte that has no token is dropped after merging. Hugging Face
                # drops it before, and so may merge its neighbours.
                tokens += [ids[byte] for byte in symbol if byte in ids]
        return tokens

    def _compile(self) -> Encoder:
        return Encoder(
            Algorithm.BYTE_PAIRS,
            self._table(),
            ranks=compiled_ranks(self.vocabulary.strings("merges")),
            takes_whole=self._rules.ignore_merges,
            by_byte=dict(enumerate(map(ord, _ALPHABET))),
        )

    def _decode(self, spelling: str) -> bytes:
        try:
            return bytes([_BYTES[character] for character in spelling])
        except KeyError:
            return to_bytes(spelling)  # A token added after training is spelled as plain text.


def _needs_merges(vocabulary: Vocabulary) -> bool:
    normal = tokens_of_kind(vocabulary, TokenKind.NORMAL)
    return any(len(vocabulary.tokens[token]) > 1 for token in normal)
