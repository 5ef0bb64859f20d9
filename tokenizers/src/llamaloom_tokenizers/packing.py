"""Many strings as two arrays, made with no Python code for each string."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Packed(NamedTuple):
    """String `i` is `codes[edges[i] : edges[i + 1]]`."""

    codes: NDArray[np.uint32]
    edges: NDArray[np.int64]


def pack(texts: Collection[str]) -> Packed:
    try:
        lengths = np.frombuffer(bytes(map(len, texts)), np.uint8)  # This is twice as fast.
    except ValueError:
        lengths = np.fromiter(map(len, texts), np.int64)
    edges = np.zeros(len(texts) + 1, np.int64)
    lengths.cumsum(out=edges[1:])
    return Packed(code_points("".join(texts)), edges)


def code_points(text: str) -> NDArray[np.uint32]:
    # Encoding as UTF-32 would call an error handler for each surrogate.
    return np.array([text]).view(np.uint32)[: len(text)]
