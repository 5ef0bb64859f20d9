"""Notes each record's outcome beside the output, so that a job can go on after a kill.

It is lines of JSON. The first has the format's version and digests of the pipeline and the input.
Each further one is [a checksum of the record, its columns, its error], in the input's order. Once
the output is whole, one object that describes it replaces those.
"""

import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..config.locks import lock
from ..errors import InputError
from .flow import Outcome
from .records.values import Row, shallow

VERSION = 1
_KEY = "llamaloom_journal"
_SYNC_SECONDS = 2


class Journal:
    """One process at a time has it."""

    def __init__(self, output: Path) -> None:
        self._output, self.path = output, output.with_name(f".{output.name}.journal")
        self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        try:
            lock(self._file, wait=False)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"Another run is writing {output}. Wait for it, or stop it.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        self._synced, self._start = time.monotonic(), 0
        self.finished: dict[str, Any] | None = None
        """What `finish` was given, if this very job has ended before."""
        self.replaces = ""
        """What differs, if another job has."""

    def begin(self, *, pipeline: str, input: str, restart: bool) -> None:
        head = {_KEY: VERSION, "pipeline": pipeline, "input": input}
        before, self._start, first = self._entry(), self._file.tell(), self._entry()
        if restart or first is None:
            return self._reset(head)
        if not (isinstance(before, dict) and before.get(_KEY) == VERSION):
            raise InputError(
                f"{self.path} is no journal of the format version {VERSION}. Upgrade llamaloom, or "
                "start again with --restart."
            )
        changed = " and the ".join(k for k in ("pipeline", "input") if before.get(k) != head[k])
        if changed and isinstance(first, dict):
            self.replaces = changed
            return self._reset(head)
        if changed:
            raise self._changed(changed)
        self.finished = first if isinstance(first, dict) else None
        return None

    def replay(self, rows: Iterator[Row], columns: Sequence[str]) -> Iterator[tuple[Row, Outcome]]:
        """It takes a row for each outcome, up to one that is half written or damaged."""
        end = self._file.seek(self._start)
        while _is_outcome(entry := self._entry(), columns):
            if (row := next(rows, None)) is None or zlib.crc32(row.as_bytes()) != entry[0]:
                raise self._changed("input")
            end = self._file.tell()
            yield row, Outcome(*entry[1:])
        self._file.truncate(self._file.seek(end))

    def note(self, row: Row, outcome: Outcome) -> None:
        self._write([zlib.crc32(row.as_bytes()), *outcome])
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def finish(self, summary: dict[str, Any]) -> None:
        self._file.seek(self._start)
        self._write(summary)
        self._file.truncate()

    def close(self) -> None:
        self._file.close()

    def _reset(self, head: dict[str, Any]) -> None:
        self._file.truncate(self._file.seek(0))
        self._write(head)
        self._start = self._file.tell()

    def _entry(self) -> Any:
        line = self._file.readline()
        try:
            return _loaded(line.decode()) if line.endswith(b"\n") else None
        except (ValueError, RecursionError):
            return None

    def _write(self, entry: Any) -> None:
        self._file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
        self._file.flush()

    def _changed(self, what: str) -> InputError:
        return InputError(
            f"The {what} changed since {self._output.name} was begun, and its results would be "
            "mixed. Undo the change to go on, or start again with --restart."
        )


def _loaded(text: str) -> Any:
    value = json.loads(text)
    for part in value if isinstance(value, list) else ():
        shallow(part, text)
    return value


def _is_outcome(entry: Any, columns: Sequence[str]) -> bool:
    match entry:
        case [int(), None, str() | None]:
            return True
        case [int(), dict(values), None]:
            return list(values) == list(columns)
    return False
