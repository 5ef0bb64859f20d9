"""`text.translate(table).split()` for long texts, with no string made for each word."""

import re
from collections.abc import Mapping
from ctypes import byref

import numpy as np
from numpy.typing import NDArray

from .library import Texts, library
from .packing import Packed, pack

_SPACE = re.compile(r"\s")


def translated_words(texts: Packed, table: Mapping[int, str]) -> tuple[Packed, NDArray[np.int64]]:
    """All the words, and the index of each text's first, with the number of words last."""
    counts = np.bincount(texts.codes)
    present = counts.nonzero()[0]
    replacements = pack([_SPACE.sub(" ", table[code]) for code in present.tolist()])
    choices = np.zeros(len(counts), np.int32)
    choices[present] = np.arange(len(present))
    room = int(counts[present] @ np.diff(replacements.edges))
    codes, edges = np.empty(room, np.uint32), np.empty(room + 1, np.int64)
    firsts = np.empty(len(texts.edges), np.int64)
    results = (array.ctypes.data for array in (codes, edges, firsts))
    library().loom_translate(
        byref(Texts(texts)), choices.ctypes.data, byref(Texts(replacements)), *results
    )
    count = firsts[-1]
    return Packed(codes[: edges[count]], edges[: count + 1]), firsts
