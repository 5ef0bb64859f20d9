"""A segment among the others of a disk cache, for three kinds of memory.

An input is a header, then NUL, then bytes to fill the parts with. The checksum is made to fit.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from llamaloom import DiskCache, Engine
from llamaloom.config.options import CacheType
from llamaloom.engine.state.segment import read_segment_header

from ._cache_files import PROMPT, generate_through, sealed
from ._models import tiny_models

WORDS = [
    b"true",
    b"false",
    b"true,",
    b"Q8_0",
    b"full",
    b"window",
    b"state",
    b"0,",
    b"[]",
    b"9" * 20,
]
_MAX_BYTES = 1 << 20
_engines: dict[str, tuple[Engine, Path]] = {}


def seeds(folder: Path) -> Iterator[bytes]:
    kinds: dict[str, CacheType] = {"llama": "f16", "qwen35": "f16", "gemma3": "q8_0"}
    for name, kind in kinds.items():
        engine = Engine(tiny_models()[name], n_ctx=256, cache_type_k=kind)
        generate_through(engine, DiskCache(sound := folder / name))
        for header in map(read_segment_header, sorted(sound.iterdir())):
            _engines[header.namespace.model] = engine, sound
            yield header.model_dump_json().encode() + b"\0\1\2\3"


def run(data: bytes, folder: Path) -> None:
    text, _, filling = data.partition(b"\0")
    (engine, sound), kind, size = next(iter(_engines.values())), None, 0
    with contextlib.suppress(ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        header = json.loads(text)
        engine, sound = _engines[header["namespace"]["model"]]
        kind, size = header["kind"], min(int(sum(header["sizes"])), _MAX_BYTES)
    content = sealed(b"LLOOMSEG", text, filling, size)
    shutil.rmtree(path := folder / "cache", ignore_errors=True)
    cache = DiskCache(path)
    for file in sound.iterdir():  # One of its own kind would be read in its place.
        if read_segment_header(file).kind != kind:
            shutil.copy(file, path)
    (path / f"llamaloom-{0:032}.kv").write_bytes(content)
    with contextlib.suppress(KeyError):
        assert len((state := cache[PROMPT]).input_ids) == state.n_tokens
    generate_through(engine, cache)
