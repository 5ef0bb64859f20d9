"""Protection of a mapped model file against being written over while it is in use.

A mapping shows whatever the file holds now, and reading it beyond a shortened file's end kills
the process with SIGBUS.
"""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Iterator

from ..errors import ModelFileError

if sys.platform == "linux":
    import fcntl


class WriteGuard:
    """Notices that an open file has changed, and holds writers off where the system allows it."""

    def __init__(self, file: io.FileIO, version: tuple[int, int] | None = None) -> None:
        self.file = file
        self._version = version or self._current()
        self._readers = 0  # Two steps overlap, and the file has only one lease.
        # Windows itself refuses to shorten a mapped file.
        self.blocks_writers = sys.platform == "win32" or self._can_lease()

    def duplicate(self) -> "WriteGuard":
        """A guard of the same contents that outlives the file. It must be closed."""
        file = io.FileIO(os.dup(self.file.fileno()))
        file.name = self.file.name
        return WriteGuard(file, self._version)

    def check(self) -> None:
        if self._current() != self._version:
            raise self._overwritten()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within this, a program that opens the file for writing waits. It raises on a change."""
        leases = self.blocks_writers and sys.platform == "linux"
        if leases and not self._lease():  # The writer's first act may be to empty the file.
            raise self._overwritten()
        self._readers += 1
        try:
            self.check()
            yield
            self.check()
        finally:
            self._readers -= 1
            if leases and not self._readers:
                self._release()

    def close(self) -> None:
        self.file.close()

    def _overwritten(self) -> ModelFileError:
        return ModelFileError(f"{self.file.name} has changed since it was opened. Load it again.")

    def _current(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns

    def _can_lease(self) -> bool:
        if leased := self._lease():
            self._release()
        return leased

    def _lease(self) -> bool:
        """Linux leases a file to its owner, while nobody has it open for writing."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                # The holder is signalled when a writer waits. SIGURG does nothing by default.
                fcntl.fcntl(self.file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self.file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                return True
        return False

    def _release(self) -> None:
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The kernel ends a lease after a writer's 45 s.
                fcntl.fcntl(self.file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
