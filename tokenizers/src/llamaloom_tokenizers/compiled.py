"""The compiled form of a vocabulary, which encodes a whole batch of words in one call."""

import ctypes
import enum
from collections.abc import Mapping
from ctypes import POINTER, byref, c_double, c_int32, c_int64, c_void_p

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamaloom.errors import InputError

from .library import Texts, library
from .packing import Packed

NONE = -1


class Algorithm(enum.IntEnum):
    BYTE_PAIRS, GEMMA4, SENTENCEPIECE, UNIGRAM, WORDPIECE, RWKV = range(6)


class Table(ctypes.Structure):
    """As in table.h."""

    _fields_ = (
        ("keys", Texts),
        ("values", c_void_p),
        ("slots", c_void_p),
        ("prefixes", c_void_p),
        ("slot_bits", c_int32),
        ("prefix_bits", c_int32),
        ("longest", c_int64),
    )

    def __init__(self, keys: Packed, values: ArrayLike, *, prefixes: bool = False) -> None:
        """Of equal keys the last counts. Looking for every key at a place needs `prefixes`."""
        self.keys = self._keys = Texts(keys)
        self._values = np.ascontiguousarray(values, np.int32)
        self.values = self._values.ctypes.data
        self.slot_bits = (self.keys.count * 3 // 2 + 1).bit_length()
        self._slots = np.zeros(1 << self.slot_bits, np.uint32)
        self.slots = self._slots.ctypes.data
        if prefixes:
            self.prefix_bits = len(keys.codes).bit_length() + 3
            self._prefixes = np.zeros(1 << self.prefix_bits - 3, np.uint8)
            self.prefixes = self._prefixes.ctypes.data
        library().loom_fill(byref(self))


class Encoder(ctypes.Structure):
    """`Rules` in encoding.cpp. Encoding only reads them, so threads may share it."""

    _fields_ = (
        ("ids", POINTER(Table)),
        ("ranks", POINTER(Table)),
        ("scores", c_void_p),
        ("unknown_score", c_double),
        ("algorithm", c_int32),
        ("unknown", c_int32),
        ("takes_whole", c_int32),
        ("longest_word", c_int32),
        ("bytes", c_int32 * 256),
    )

    def __init__(
        self,
        algorithm: Algorithm,
        ids: Table,
        *,
        ranks: Table | None = None,
        scores: ArrayLike = (),
        unknown_score: float = 0,
        unknown: int | None = None,
        takes_whole: bool = False,
        longest_word: int = 0,
        by_byte: Mapping[int, int] | None = None,
    ) -> None:
        self._scores = np.ascontiguousarray(scores, np.float32)
        super().__init__(
            ctypes.pointer(ids),
            ranks and ctypes.pointer(ranks),
            self._scores.ctypes.data,
            unknown_score,
            algorithm,
            NONE if unknown is None else unknown,
            takes_whole,
            longest_word,
            tuple((by_byte or {}).get(byte, NONE) for byte in range(256)),
        )

    def encode(self, words: Packed) -> tuple[NDArray[np.int32], NDArray[np.int64]]:
        """The tokens, and where each word's start among them, with the end of the last."""
        # There is at most a token for each byte.
        room = len(words.codes) + 3 * int(np.count_nonzero(words.codes > 127))
        tokens, edges = np.empty(room, np.int32), np.empty(len(words.edges), np.int64)
        results = tokens.ctypes.data, room, edges.ctypes.data
        if not library().loom_encode(byref(self), byref(Texts(words)), *results):
            raise InputError(
                f"There is not enough memory to tokenize {len(words.codes):,} characters at once. "
                "Pass the text in parts."
            )
        return tokens, edges
