"""SentencePiece's BPE with byte fallback, as in Llama 2 and Mistral."""

import math
import re
from collections.abc import Iterable

from llamaloom.hookspecs import Vocabulary

from .base import WordTokenizer, to_bytes
from .merging import merge

_SPACE = "▁"


class SentencePieceTokenizer(WordTokenizer):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary, bos=1, eos=2, adds_bos=True)
        self.adds_space = vocabulary.setting("add_space_prefix", True)
        if math.isnan(vocabulary.scores.max()):
            raise vocabulary.error("scores", "holds NaN")
        self._ranks: list[float] = (-vocabulary.scores).tolist()
        self._unknown = vocabulary.token_id("unknown") or 0
        self._byte_tokens = {byte: token for token, byte in self._byte_values.items()}
        self._boundary = _word_boundary(vocabulary.tokens)

    def _split(self, text: str) -> Iterable[str]:
        prefix = _SPACE if self.adds_space else ""
        return self._boundary.split(prefix + text.replace(" ", _SPACE))

    def _encode_word(self, word: str) -> list[int]:
        tokens = []
        for symbol in merge(word, self._rank):
            if symbol in self._ids:
                tokens.append(self._ids[symbol])
                continue
            data = to_bytes(symbol)
            if all(byte in self._byte_tokens for byte in data):
                tokens += [self._byte_tokens[byte] for byte in data]
            else:
                tokens.append(self._unknown)
        return tokens

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else self._ranks[token]

    def _decode(self, spelling: str) -> bytes:
        return to_bytes(spelling.replace(_SPACE, " "))


def _word_boundary(spellings: list[str]) -> re.Pattern[str]:
    """Matches before a space, unless some token joins a space to the character before it.

    SentencePiece merges over a whole text. Cutting it where no merge can cross gives the same
    tokens, and words that can be cached.
    """
    joined = re.findall(f"{_SPACE}(?<=([^\0]){_SPACE})", "\0".join(spellings))
    return re.compile(f"(?<=[^\0{re.escape(''.join(set(joined)))}])(?={_SPACE})")
