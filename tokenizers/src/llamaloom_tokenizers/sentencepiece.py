"""SentencePiece's BPE with byte fallback, as in Llama 2 and Mistral."""

from collections.abc import Sequence

import numpy as np

from llamaloom.hookspecs import Vocabulary

from .base import SPACE, WordTokenizer, checked_scores
from .compiled import Algorithm, Encoder
from .cutting import Cutter
from .merging import merge


class SentencePieceTokenizer(WordTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, bos=1, eos=2, adds_bos=True)
        self.adds_space = vocabulary.setting("add_space_prefix", True)
        ranks = self._token_ranks = np.unique(-checked_scores(vocabulary), return_inverse=True)[1]
        tokens = np.fromiter(self._ids.values(), np.intp, len(self._ids))
        self._ranks: dict[str, int] = dict(zip(self._ids, ranks[tokens].tolist(), strict=True))
        self._unknown = vocabulary.token_id("unknown") or 0
        self._cutter = Cutter(self._spellings)

    def _split(self, texts: Sequence[str]) -> list[list[str]]:
        prefix = SPACE if self.adds_space else ""
        return [[prefix + text.replace(" ", SPACE)] for text in texts]

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for symbol in merge(word, self._ranks):
            if symbol in self._ids:
                tokens.append(self._ids[symbol])
            else:
                tokens += self._as_bytes(symbol) or [self._unknown]
        return tokens

    def _compile(self) -> Encoder:
        return Encoder(
            Algorithm.SENTENCEPIECE,
            self._table(),
            ranks=self._table(self._token_ranks),
            unknown=self._unknown,
            by_byte=self._byte_tokens,
        )
