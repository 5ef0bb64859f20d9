"""Keeps the models' answers beside the output, so that a changed job computes only what is new.

It is a SQLite database, whose `user_version` is the format's. `answers` has the JSON of each by
its key, a digest of all that it depends on, and its `turn` among the calls with that key: records
with the same prompt each keep their own random draw. `used` counts the current job's calls.
"""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import ComputeError
from .step_model import Answer

VERSION = 1
_SETUP = f"""
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS answers (key TEXT, turn INTEGER, json TEXT, PRIMARY KEY (key, turn));
CREATE TABLE IF NOT EXISTS used (key TEXT PRIMARY KEY, count INTEGER) WITHOUT ROWID;
PRAGMA user_version = {VERSION};
"""


def answers_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.answers")


def remove_answers(output: Path) -> None:
    for suffix in "", "-wal":
        Path(f"{answers_of(output)}{suffix}").unlink(missing_ok=True)


class AnswerCache:
    """The answers of the jobs that wrote one output. Whoever has its journal's lock may open it."""

    def __init__(self, path: Path) -> None:
        self._path, self._pending = path, Counter[str]()
        with self._explained(), contextlib.ExitStack() as stack:
            self._db = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")  # So it needs no shared memory.
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
                raise sqlite3.DatabaseError(f"it has the format version {version}")
            self._db.executescript(_SETUP)
            stack.pop_all()

    def begin(self) -> None:
        """Make every answer available to a new job."""
        with self._explained(), self._db:
            self._db.execute("DELETE FROM used")

    def recall(self, key: str) -> str | None:
        """The next answer with this key that the job has not had."""
        with self._explained():
            turn = self._used(key) + self._pending[key]
            self._pending[key] += 1
            query = "SELECT json FROM answers WHERE key = ? AND turn = ?"
            found = self._db.execute(query, (key, turn)).fetchone()
        return found[0] if found else None

    def keep(self, answers: Iterable[Answer]) -> None:
        """Store the answers of one record. Records come in the input's order."""
        with self._explained(), self._db:
            for key, text, _ in answers:
                turn = self._used(key)
                self._db.execute("REPLACE INTO used VALUES (?, ?)", (key, turn + 1))
                self._db.execute(
                    "INSERT INTO answers VALUES (?, ?, ?) ON CONFLICT (key, turn) "
                    "DO UPDATE SET json = excluded.json WHERE json IS NOT excluded.json",
                    (key, turn, text),
                )
                if (left := self._pending.pop(key, 0) - 1) > 0:
                    self._pending[key] = left

    def prune(self) -> None:
        """Forget what the job that has ended did not use."""
        with self._explained(), self._db:
            self._db.execute(
                "DELETE FROM answers "
                "WHERE turn >= IFNULL((SELECT count FROM used WHERE used.key = answers.key), 0)"
            )

    def close(self) -> None:
        self._db.close()

    def _used(self, key: str) -> int:
        found = self._db.execute("SELECT count FROM used WHERE key = ?", (key,)).fetchone()
        return int(found[0]) if found else 0

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise ComputeError(
                f"The earlier answers in {self._path} cannot be used: {error}. Without that file, "
                "they are computed again."
            ) from None
