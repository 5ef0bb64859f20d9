"""A state file, loaded by name and found in a prompt cache, for three kinds of memory.

An input is a header, then NUL, then bytes to fill the memory with. The checksum is made to fit.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from llamaloom import Engine
from llamaloom.config.options import CacheType
from llamaloom.engine.state.disk_cache import DiskCache
from llamaloom.engine.state.format import State, header_of
from llamaloom.errors import LlamaloomError

from ._cache_files import PROMPT, generate_through, sealed
from ._models import tiny_models

WORDS = [b"null", b"true", b"false", b"Q8_0", b"Q4_0", b"0,", b"[]", b"9" * 10, b"9" * 20]
_MAX_BYTES = 1 << 20
_engines: dict[str, Engine] = {}


def seeds(folder: Path) -> Iterator[bytes]:
    kinds: dict[str, CacheType] = {"llama": "f16", "qwen35": "f16", "gemma3": "q8_0"}
    for name, kind in kinds.items():
        engine = Engine(tiny_models()[name], n_ctx=256, cache_type_k=kind)
        for length in 1, 3, 49:
            header = header_of(engine.save_state(PROMPT[:length]))
            _engines[header.model] = engine
            yield header.model_dump_json().encode() + b"\0\1\2\3"


def run(data: bytes, folder: Path) -> None:
    text, _, filling = data.partition(b"\0")
    engine, size = next(iter(_engines.values())), 0
    with contextlib.suppress(ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        header = json.loads(text)
        engine, size = _engines[header["model"]], min(int(sum(header["sizes"])), _MAX_BYTES)
    content = sealed(b"LLOOMSTA", text, filling, size)
    shutil.rmtree(folder / "cache", ignore_errors=True)
    cache = DiskCache(folder / "cache")
    (path := folder / "cache" / f"{0:032}.state").write_bytes(content)
    with contextlib.suppress(LlamaloomError):
        assert len((state := State.load(path)).input_ids) == state.n_tokens
        engine.generate([*engine.load_state(path), 3], max_tokens=1)
    generate_through(engine, cache)
