"""A control vector's GGUF file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llamaloom.modelfile.directions import read_directions

from ._files import NUMBERS, gguf_bytes, stored

WORDS = [*NUMBERS, b"direction.", b"general.type"]


def seeds(folder: Path) -> Iterator[bytes]:
    tensors = {f"direction.{number}": stored(np.ones(4)) for number in ("1", "02")}
    yield gguf_bytes({"general.architecture": "controlvector"}, tensors)


def run(data: bytes, folder: Path) -> None:
    (path := folder / "input").write_bytes(data)
    assert np.isfinite(read_directions(path, layers=3, width=4)).all()
