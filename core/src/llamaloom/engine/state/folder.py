"""A disk cache's folder: its files, its size limit, and sharing it with other processes."""

import contextlib
import errno
import math
import os
import re
import secrets
import shutil
import stat
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ...errors import StateError, warn
from ...runtime.attention.base import Bytes
from .format import NewerFormatError, State, header_of, holds_state, read_header, replacing
from .index import PromptCacheIndex
from .segment import SegmentHeader, file_size, read_segment, read_segment_header, write_segment
from .segment_index import SegmentIndex
from .writer import BackgroundWriter

_OWN_NAME = re.compile(r"llamaloom-[0-9a-f]{32}\.kv|[0-9a-f]{32}\.state")
_PARTIAL_NAME = re.compile(r"\.llamaloom-[0-9a-f]{16}\.partial")
_ABANDONED_SECONDS = 120
_MANY_FILES, _RESCAN_SECONDS = 1000, 2
_SPARE_BYTES, _SPARE_SHARE = 1 << 30, 0.01  # The lesser stays free on the disk.


class _File(NamedTuple):
    size: int
    used: int
    """Its mtime, in nanoseconds."""


class CacheFolder:
    """The segments and whole states in a folder, with LRU eviction.

    A file never changes once it has its name, and any process may delete it at any time, so
    processes need no lock between them. The writer never holds `lock` for I/O.
    """

    def __init__(self, path: str | os.PathLike[str], capacity_bytes: float) -> None:
        self.path, self._capacity = Path(path).absolute(), capacity_bytes
        self.segments, self.states = SegmentIndex(), PromptCacheIndex()
        self.writer = BackgroundWriter()
        self._locks: dict[int, threading.RLock] = {}
        self.size = 0
        """The bytes of its files."""
        self._files: dict[str, _File] = {}
        self._queued: dict[str, Sequence[Bytes]] = {}  # Segments that are indexed, but not written.
        self._undeletable: set[str] = set()
        self._rescan_at, self._failing = -math.inf, False
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"{path} cannot hold a cache: {error.strerror}.") from error

    @property
    def lock(self) -> "threading.RLock":
        """The lock of the two indexes. A fork gets a new one, since the writer may hold the old."""
        return self._locks.get(pid := os.getpid()) or self._locks.setdefault(pid, threading.RLock())

    def refresh(self) -> None:
        """Take in what other processes have written or deleted."""
        if time.monotonic() < self._rescan_at:
            return
        with self.lock:
            known = set(self._files)
        try:
            names = set(os.listdir(self.path))
        except OSError:
            names = set()
        for name in known - names:
            self._forget(name)
        for name in names - known - self._undeletable:
            # Another process may have just evicted it, or a later release written it.
            with contextlib.suppress(OSError, NewerFormatError):
                self._discover(name)
        if len(names) > _MANY_FILES:
            self._rescan_at = time.monotonic() + _RESCAN_SECONDS

    def add_segment(
        self,
        header: SegmentHeader,
        parts: Sequence[Bytes],
        *,
        after: Sequence[str],
        replaces: str | None = None,
    ) -> str:
        """Queue a segment, which can be read at once, and return its name.

        It is of no use without the segments `after`, so they are not evicted for it.
        """
        # The name is random, so that a listing cannot confirm a guess at a prompt.
        name, after = f"llamaloom-{secrets.token_hex(16)}.kv", list(after)
        with self.lock:
            self.writer.submit(lambda: self._write(name, after, replaces), sum(header.sizes))
            self._queued[name] = parts
            self.segments.add(name, header)
        return name

    def read_segment(self, name: str) -> list[Bytes]:
        """A segment's parts, pages with a row for each token. It may raise `StateError`."""
        with self.lock:
            header, parts = self.segments.headers.get(name), self._queued.get(name)
        try:
            if header is None:
                raise FileNotFoundError
            parts = read_segment(self.path / name, header) if parts is None else parts
        except (OSError, StateError) as error:
            self.delete(name)
            if not isinstance(error, FileNotFoundError):
                warn_of(error)
            raise StateError(f"{name} cannot be read.") from error
        if header.kind == "state":
            return list(parts)
        return [part.reshape(len(header.tokens), -1) for part in parts]

    def add_state(self, name: str, state: State) -> None:
        """Write a whole state now."""
        if self._make_room(state.llama_state_size, ()):
            state.save(self.path / name)
            with self.lock:
                self.states.add(name, header_of(state), state.llama_state_size)
                self._note(name, _File(state.llama_state_size, 0))
            self.touch([name])

    def touch(self, names: Iterable[str]) -> None:
        """Mark files as used, the first ones last, so that a sequence is evicted from its end."""
        now = time.time_ns()
        for age, name in enumerate(names):
            used = now - 100 * age  # The file system's own clock is too coarse for LRU order.
            with contextlib.suppress(OSError):
                os.utime(self.path / name, ns=(used, used))
            with self.lock:
                if file := self._files.get(name):
                    self._note(name, file._replace(used=used))

    def delete(self, name: str) -> None:
        self._forget(name)
        try:
            (self.path / name).unlink(missing_ok=True)
        except OSError:
            self._undeletable.add(name)

    def _write(self, name: str, after: list[str], replaces: str | None) -> None:
        self.refresh()
        with self.lock:
            header, parts = self.segments.headers.get(name), self._queued.get(name)
            orphaned = not all(one in self.segments.headers for one in after)
        try:
            if header is None or parts is None or orphaned:
                return self._forget(name)
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may have been cleared.
            if not self._make_room(size := file_size(header), set(after)):
                return self._forget(name)
            with replacing(self.path / name) as file:
                write_segment(file, header, parts)
        except OSError as error:
            self._forget(name)
            failing, self._failing = self._failing, True
            if not failing:
                warn(f"Prompts cannot be stored in {self.path}: {error.strerror or error}.")
            return None
        self._failing = False
        with self.lock:
            if wanted := self._queued.pop(name, None) is not None:
                self._note(name, _File(size, 0))
        if unwanted := replaces if wanted else name:
            self.delete(unwanted)
        return self.touch([*after, name])

    def _make_room(self, size: int, kept: Collection[str]) -> bool:
        """Evict for a new file, unless it could not fit even then."""
        disk = shutil.disk_usage(self.path)
        free = disk.free - min(_SPARE_BYTES, disk.total * _SPARE_SHARE) if disk.total else math.inf
        with self.lock:
            least = size + sum(self._files[name].size for name in kept if name in self._files)
            limit = min(self._capacity, self.size + free)
        if least > self._capacity:
            return False
        if least > limit:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        while self.size + size > limit:
            with self.lock:
                files = [(file, name) for name, file in self._files.items() if name not in kept]
            if not files:
                return False
            for file, name in sorted(files, key=lambda pair: pair[0].used):
                if self.size + size <= limit or self._used_elsewhere(name, file):
                    break
                self.delete(name)
        return True

    def _used_elsewhere(self, name: str, file: _File) -> bool:
        """Whether another process has touched a file, whose time is then brought up to date."""
        try:
            used = (self.path / name).stat().st_mtime_ns
        except OSError:
            return False
        with self.lock:
            if touched := used > file.used and name in self._files:
                self._note(name, file._replace(used=used))
        return touched

    def _discover(self, name: str) -> None:
        if not (_OWN_NAME.fullmatch(name) or _PARTIAL_NAME.fullmatch(name)):
            return
        status = (path := self.path / name).lstat()
        if not stat.S_ISREG(status.st_mode):
            return
        if _PARTIAL_NAME.fullmatch(name):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink()
            return
        try:
            if name.endswith(".kv"):
                segment = read_segment_header(path)
                with self.lock:
                    if name not in self.segments.headers:
                        self.segments.add(name, segment)
                        self._note(name, _File(status.st_size, status.st_mtime_ns))
            elif holds_state(path):  # A user's own file could have such a name.
                with path.open("rb") as file:
                    header = read_header(file)
                with self.lock:
                    self.states.add(name, header, status.st_size)
                    self._note(name, _File(status.st_size, status.st_mtime_ns))
        except NewerFormatError:
            raise
        except StateError as error:
            path.unlink()
            warn_of(error)

    def _note(self, name: str, file: _File) -> None:
        self.size += file.size - self._files.get(name, _File(0, 0)).size
        self._files[name] = file

    def _forget(self, name: str) -> None:
        with self.lock:
            self.size -= self._files.pop(name, _File(0, 0)).size
            self._queued.pop(name, None)
            self.segments.remove(name)
            self.states.remove(name)


def warn_of(error: Exception) -> None:
    warn(f"The prompt cache was passed over. {error}")
