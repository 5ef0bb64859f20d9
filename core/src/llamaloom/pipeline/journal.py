"""Notes each record's outcome beside the output, so that a job can go on after a kill.

It is lines of JSON. The head has the format's version, digests of the pipeline, its models and the
input, those of the files that the job may replace, and whether it is a trial. Each further line is
[a checksum of the record, its columns, its error], in the input's order, with the number of its
answers that were cut off if there are any. Once the output is whole, one object that describes it
replaces those.

Version 1 has no trials, and no cache of answers beside it. A head without `models` is taken at its
word: `pipeline` covers samples of each model.
"""

import contextlib
import json
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..system.locks import lock
from .flow import Outcome
from .identity import JobIdentity
from .records.values import Row, shallow

VERSION = 2
_KEY = "llamaloom_journal"
_SYNC_SECONDS = 2


def journal_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.journal")


class Journal:
    """The log of a job's finished records, which one process at a time has locked."""

    def __init__(self, output: Path) -> None:
        self._output, self.path = output, journal_of(output)
        self._file = os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
        try:
            lock(self._file, wait=False)
        except BlockingIOError:
            self._file.close()
            raise InputError(f"Another run is writing {output}. Wait for it, or stop it.") from None
        except OSError:
            pass  # Some network file systems have no locks.
        self._synced = time.monotonic()
        self._head, self._start, self._first = self._entry(), self._file.tell(), self._entry()

    @property
    def begun(self) -> bool:
        """Whether any job has started to write this output."""
        return isinstance(self._head, dict) and self._head.get(_KEY) in (1, VERSION)

    @property
    def trial(self) -> bool:
        """Whether its job had a limit on the records."""
        return self.begun and self._head.get("trial") is True

    @property
    def resumable(self) -> bool:
        """Whether it has outcomes of a job that has not ended."""
        return self._first is not None and self.summary is None

    @property
    def summary(self) -> dict[str, Any] | None:
        """What `finish` was given, if its job has ended."""
        return self._first if isinstance(self._first, dict) else None

    @property
    def replaceable(self) -> list[str]:
        """The digests of the files that its job may write over."""
        digests = self._head.get("replaceable") if self.begun else None
        return digests if isinstance(digests, list) else []

    def changes(self, identity: JobIdentity, input: str) -> str:
        """What differs from the last job here. For an unfinished one of version 1, an error."""
        if self._first is None:
            return ""
        if not self.begun:
            raise InputError(
                f"{self.path} is no journal of the format version 1 or {VERSION}. Upgrade "
                "llamaloom, or start again with --restart."
            )
        same_steps = self._head.get("pipeline") == identity.pipeline
        differs = {
            "pipeline": not same_steps,
            "model": same_steps and self._head.get("models", identity.models) != identity.models,
            "input": self._head.get("input") != input,
        }
        changed = " and the ".join(name for name, different in differs.items() if different)
        if changed and self.resumable and self._head[_KEY] == 1:
            raise self._changed(changed)
        return changed

    def begin(
        self, identity: JobIdentity, input: str, *, replaceable: list[str], trial: bool
    ) -> None:
        """Forget any other job."""
        digests = {"pipeline": identity.pipeline, "models": identity.models, "input": input}
        self._reset({_KEY: VERSION, **digests, "replaceable": replaceable, "trial": trial})

    def renew(self, identity: JobIdentity) -> None:
        """Add the models' digest to an ended job's head that lacks it."""
        if "models" not in self._head and (summary := self.summary):
            self._reset(self._head | {"models": identity.models})
            self.finish(summary)

    def replay(self, rows: Iterator[Row], columns: Sequence[str]) -> Iterator[tuple[Row, Outcome]]:
        """Pair the logged outcomes with their rows, up to one that is half written or damaged."""
        end = self._file.seek(self._start)
        while _is_outcome(entry := self._entry(), columns):
            if (row := next(rows, None)) is None or zlib.crc32(row.as_bytes()) != entry[0]:
                raise self._changed("input")
            end = self._file.tell()
            yield row, Outcome(*entry[1:])
        self._file.truncate(self._file.seek(end))

    def note(self, row: Row, outcome: Outcome) -> None:
        self._write([zlib.crc32(row.as_bytes()), *outcome[: 3 if outcome.cut else 2]])
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def finish(self, summary: dict[str, Any]) -> None:
        self._file.seek(self._start)
        self._write(summary)
        self._file.truncate()
        self._first = summary

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):
            if not self._file.seek(0, os.SEEK_END):  # The job was refused.
                self.path.unlink()

    def _reset(self, head: dict[str, Any]) -> None:
        self._file.truncate(self._file.seek(0))
        self._write(head)
        self._head, self._start, self._first = head, self._file.tell(), None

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
        case [int(), dict(values), None] | [int(), dict(values), None, int()]:
            return list(values) == list(columns)
    return False
