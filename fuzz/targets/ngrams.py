"""llama.cpp's n-gram cache."""

import struct
from collections.abc import Iterator
from pathlib import Path

from llamaloom.modelfile.ngrams import read_ngrams


def seeds(folder: Path) -> Iterator[bytes]:
    words = [1, 2, -1, -1, 2, 7, 3, 9, 1, 4, 5, 6, -1, 1, 8, 2]
    yield struct.pack(f"<{len(words)}i", *words)


def run(data: bytes, folder: Path) -> None:
    (path := folder / "input").write_bytes(data)
    for token, count, total in read_ngrams(path, vocab_size=1 << 16).values():
        assert 0 <= token < 1 << 16 and 0 < count <= total
