"""Makes words for the algorithms that have none, and work on a whole text."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .packing import Packed, pack

_TABLE_BITS = 21


class Cutter:
    """Cuts between any two characters that no token has side by side.

    No token can span such a cut, so the words give the tokens of the whole, and can be cached.
    """

    def __init__(self, spellings: Packed) -> None:
        # Two pairs may share a slot. That loses a cut, which costs time but changes no token.
        self._joined = np.zeros(1 << _TABLE_BITS, np.bool_)
        slots, ends = _pairs(spellings.codes), spellings.edges
        slots[ends[(ends > 0) & (ends <= len(slots))] - 1] = 0  # These span two tokens.
        self._joined[slots] = True

    def cut(self, texts: Sequence[str]) -> list[list[str]]:
        """The words of each text. A call to numpy is dear, so all the texts share one."""
        whole, packed = "".join(texts), pack(texts)
        cuts = self.cut_packed(packed).edges
        words = [whole[start:end] for start, end in itertools.pairwise(cuts.tolist())]
        return [words[a:b] for a, b in itertools.pairwise(cuts.searchsorted(packed.edges).tolist())]

    def cut_packed(self, texts: Packed) -> Packed:
        is_cut = np.empty(len(texts.codes) + 1, np.bool_)
        is_cut[1:-1] = ~self._joined.take(_pairs(texts.codes))
        is_cut[texts.edges] = True
        return Packed(texts.codes, is_cut.nonzero()[0])


def _pairs(codes: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """The slot of each character with the next."""
    slots: NDArray[np.uint32] = codes[:-1] * np.uint32(0x9E3779B1)
    slots >>= np.uint32(32 - _TABLE_BITS)
    slots ^= codes[1:]  # A code point has 21 bits too.
    return slots
