"""A worker's disk cache of weights, which spares a client from sending them at each load.

Before it sends a large tensor to a buffer of weights, ggml's client offers its hash. It never does
so for activations or the KV cache, and only what was offered is stored.

An entry is | magic | key | size | the data | SHA-256 of the data |, in a file named by the key.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from . import protocol
from .protocol import Connection
from .tensors import WireTensor

_MAGIC = b"LLOOMRW1"
_START = struct.Struct("<8s32sQ")
_OVERHEAD = _START.size + hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16}\.partial)?")
_PIECE_BYTES = 1 << 20
_SPARED_DISK_BYTES = 1 << 30


class WeightCache:
    """A folder of at most `limit` bytes. The entries that were used longest ago go first.

    Trouble with the disk is reported, and costs only the sending of the weights.
    """

    def __init__(self, folder: Path, limit: int, report: Callable[[str], None]) -> None:
        self.folder, self._limit, self._report = folder, limit, report
        self._lock = threading.Lock()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if hasattr(os, "getuid") and folder.stat().st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            folder.chmod(0o700)
            for *_, path in self._entries():
                if path.suffix:  # Left by a kill. A worker that is still at it loses one entry.
                    path.unlink(missing_ok=True)
            self._make_room(0, used_before=float("inf"))
        except OSError as error:
            raise InputError(
                f"Weights cannot be cached in {folder}: {protocol.reason(error)}. Set "
                "LLAMALOOM_CACHE to another folder, or pass --cache-size 0."
            ) from None

    def send(self, key: bytes, write: Callable[[int, Iterable[bytes]], None]) -> bool:
        """Give `write` an entry's size and pieces, and return whether they were the right ones."""
        path = self.folder / key.hex()
        try:
            file = path.open("rb")
        except OSError:
            return False
        with file:
            # The size is checked first: too many bytes would overwrite the next tensor.
            size = os.fstat(file.fileno()).st_size - _OVERHEAD
            if intact := size > 0 and _read(file, _START.size) == _START.pack(_MAGIC, key, size):
                checksum = hashlib.sha256()
                write(size, _pieces(file, size, checksum.update))
                intact = _read(file, checksum.digest_size) == checksum.digest()
        if not intact:
            self._report(f"{path} is damaged, so the client sends that weight again")
        with contextlib.suppress(OSError):
            if intact:
                _touch(path)
            else:
                path.unlink()
        return intact

    def storing(
        self, key: bytes, size: int, pieces: Iterable[bytes], *, used_before: float
    ) -> Iterator[bytes]:
        """Pass the pieces on, and store them if only entries `used_before` a time must go."""
        path = self.folder / key.hex()
        partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        checksum, file = hashlib.sha256(), None
        try:
            with self._noting_trouble(), self._lock:
                if self._make_room(size + _OVERHEAD, used_before=used_before):
                    file = open(partial, "xb", opener=lambda p, f: os.open(p, f, 0o600))  # noqa: SIM115
                    file.truncate(size + _OVERHEAD)  # So that it counts in full from now on.
                    file.write(_START.pack(_MAGIC, key, size))
            trouble = None
            for piece in pieces:
                yield piece
                try:
                    if file and not trouble:
                        checksum.update(piece)
                        file.write(piece)
                except OSError as error:
                    trouble = error
            with self._noting_trouble():
                if trouble:
                    raise trouble
                if file:  # No fsync: the checksum finds what a power cut has left unwritten.
                    file.write(checksum.digest())
                    file.close()
                    _touch(partial.replace(path))
        finally:
            if file:
                with contextlib.suppress(OSError):
                    file.close()
                with contextlib.suppress(OSError):
                    partial.unlink()

    def _make_room(self, size: int, *, used_before: float) -> bool:
        entries = sorted(self._entries())
        room = self._limit - sum(taken for _, taken, _ in entries)
        if size:
            room = min(room, shutil.disk_usage(self.folder).free - _SPARED_DISK_BYTES)
        old = [(taken, path) for used, taken, path in entries if used < used_before]
        if room + sum(taken for taken, _ in old) < size:
            return False
        for taken, path in old:
            if room >= size:
                break
            path.unlink(missing_ok=True)
            room += taken
        return True

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        """When each was last used, its size and its path."""
        for path in self.folder.iterdir():
            if _OWN_FILE.fullmatch(path.name):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    yield status.st_mtime, status.st_size, path

    @contextlib.contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._report(f"a weight was not cached in {self.folder}: {protocol.reason(error)}")


class CachedWrites:
    """One client's writes to its server, by way of the cache."""

    def __init__(self, cache: WeightCache, server: Connection) -> None:
        self._cache, self._server = cache, server
        # A model that is larger than the cache must not evict its own start, or nothing would hit.
        self._began = time.time()
        self._missed: tuple[bytes, bytes] | None = None  # How its write will start, and its key.

    def write_by_hash(self, body: bytes) -> bool:
        """Write a weight from the cache, or return False for the client to send it."""
        described, tensor = body[: protocol.TENSOR_BYTES], WireTensor.unpack(body)
        offset, digest = struct.unpack_from("<8s8s", body, protocol.TENSOR_BYTES)
        # ggml's hash has only 64 bits, and says nothing of the size.
        key = hashlib.sha256(struct.pack("<5I", tensor.type, *tensor.ne) + offset + digest).digest()
        start = described + protocol.YES + offset
        found = self._cache.send(key, lambda size, pieces: self._write(start, size, pieces))
        self._missed = None if found else (start, key)
        return found

    def write(self, client: Connection, size: int) -> None:
        start = client.receive(min(size, protocol.WRITE_START_BYTES))
        size -= len(start)
        pieces, missed, self._missed = client.pieces(size), self._missed, None
        if missed and missed[0] == start:
            pieces = self._cache.storing(missed[1], size, pieces, used_before=self._began)
        self._write(start, size, pieces)

    def _write(self, start: bytes, size: int, pieces: Iterable[bytes]) -> None:
        self._server.stream(protocol.WRITE, len(start) + size, start, pieces)


def _pieces(file: BinaryIO, size: int, note: Callable[[bytes], None]) -> Iterator[bytes]:
    for done in range(0, size, _PIECE_BYTES):
        note(piece := _read(file, min(_PIECE_BYTES, size - done)))
        yield piece


def _read(file: BinaryIO, size: int) -> bytes:
    """Zeros stand in for what cannot be read, since the server awaits so many bytes."""
    try:
        return file.read(size).ljust(size, b"\0")
    except OSError:
        return bytes(size)


def _touch(path: Path) -> None:
    """By the clock that sessions go by. The file system's own may lag behind it."""
    os.utime(path, (time.time(),) * 2)
