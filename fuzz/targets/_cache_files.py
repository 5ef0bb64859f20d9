"""What the targets for states and for segments share."""

import hashlib
import struct

from llamaloom import DiskCache, Engine

PROMPT = list(range(3, 53))


def sealed(magic: bytes, header: bytes, filling: bytes, size: int) -> bytes:
    """A file of version 1 with `size` bytes after its header, and a checksum that fits."""
    body = struct.pack("<8sII", magic, 1, len(header)) + header
    body += ((filling + b"\0") * (1 + size // (len(filling) + 1)))[:size]
    return body + hashlib.sha256(body).digest()


def generate_through(engine: Engine, cache: DiskCache) -> None:
    """Run the prompt with nothing in memory, so that the cache is read."""
    engine._model.loop.forget()
    engine._cache = cache
    try:
        engine.generate(PROMPT, max_tokens=1)
    finally:
        engine._cache = None
        cache.folder.writer.flush()
