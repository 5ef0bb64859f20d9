"""BPE on characters, as in Gemma 4: a list of merges, SentencePiece's spelling, byte fallback."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llamaloom.hookspecs import Vocabulary

from .base import SPACE, WordTokenizer
from .compiled import Algorithm, Encoder
from .cutting import Cutter
from .merging import compiled_ranks, merge, merge_ranks

_LINES = re.compile(r"[^\n]+|\n+")
_WORDS = re.compile(rf"{SPACE}[^{SPACE}\n]*|\n+")
_BARE_LINE_START = re.compile(rf"^(?=[^{SPACE}\n])", re.MULTILINE)


@dataclass(frozen=True)
class Variant:
    whole_breaks: bool = True
    """Whether a run of line breaks that is a token is taken whole."""
    spaced_words: bool = False
    """Whether each space starts a word, and each line starts with a space."""
    needs_bos: bool = False
    """Early files of Gemma 4 wrongly say that it does not."""


VARIANTS = {
    "gemma4": Variant(needs_bos=True),
    "granite-embed-multi-311m": Variant(needs_bos=True),
    "mmbert": Variant(spaced_words=True),
    "sarvam-moe": Variant(whole_breaks=False),
    "domyn-small": Variant(whole_breaks=False),
}
"""By `tokenizer.ggml.pre`, for files whose `tokenizer.ggml.model` is gpt2."""


class Gemma4Tokenizer(WordTokenizer):
    def __init__(
        self, vocabulary: Vocabulary, variant: Variant = VARIANTS["gemma4"], end: int | None = None
    ) -> None:
        """`end` is the BOS and EOS of a file that names none."""
        super().__init__(vocabulary, bos=end, eos=end, adds_bos=variant.needs_bos)
        self.adds_bos |= variant.needs_bos and self.bos is not None
        scheme = vocabulary.setting("metaspace.prepend_scheme", "never")
        if scheme not in ("never", "first"):
            raise vocabulary.error(
                "metaspace.prepend_scheme", f"is {scheme[:40]!r}, not 'never' or 'first'"
            )
        self._space_first = scheme == "first"
        self.adds_space = self._space_first or variant.spaced_words
        self._variant = variant
        self._ranks = merge_ranks(vocabulary.strings("merges"))
        if not self._ranks:
            raise vocabulary.error("merges", "is missing")
        self._cutter = Cutter(self._spellings)

    def _encode_parts(self, parts: list[str | int]) -> list[int]:
        match parts:
            case [str(first), *_] if self._space_first and first[0] not in (" ", SPACE):
                parts[0] = SPACE + first
        return super()._encode_parts(parts)

    def _split(self, texts: Sequence[str]) -> list[list[str]]:
        spelled = (text.replace(" ", SPACE) for text in texts)
        if self._variant.spaced_words:
            return [_WORDS.findall(_BARE_LINE_START.sub(SPACE, text)) for text in spelled]
        return [_LINES.findall(text) for text in spelled]

    def _encode_word(self, word: str) -> list[int]:
        ids = self._ids
        if word[0] == "\n" and self._variant.whole_breaks and word in ids:
            return [ids[word]]
        tokens = []
        for symbol in merge(word, self._ranks, " "):
            if symbol in ids:
                tokens.append(ids[symbol])
            else:
                tokens += self._as_bytes(symbol)
        return tokens

    def _compile(self) -> Encoder:
        return Encoder(
            Algorithm.GEMMA4,
            self._table(),
            ranks=compiled_ranks(self.vocabulary.strings("merges")),
            takes_whole=self._variant.whole_breaks,
            by_byte=self._byte_tokens,
        )
