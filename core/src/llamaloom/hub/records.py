"""Cache records: small JSON files that map a hub request to its finished files.

A record is written after its files are whole. It is only a shortcut: one that is damaged, of
another version, or wrong about its files counts as absent.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import warn
from ..system.locks import lock

VERSION = 1


def cache_name(label: str, identity: object) -> str:
    """A file name that is readable for `label`, safe whatever it is, and unique to `identity`."""
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    readable = re.sub(r"[^A-Za-z0-9._-]+", "--", label)[-80:].strip(".-")
    return f"{readable or 'model'}-{digest[:16]}"


class Record:
    """The cache record of one download or conversion."""

    def __init__(
        self, cache: Path, label: str, key: Mapping[str, Any], *, dated: bool = False
    ) -> None:
        """`key` is plain JSON. `dated` is for files in a folder where others may replace them.

        Files in a cache are checked by size alone, because copying a cache changes their times.
        """
        self.path = cache / "records" / f"{cache_name(label, key)}.json"
        self.key = key
        self._dated = dated

    def load(self, source: object = None) -> Path | None:
        """The first file, if all are as they were recorded and were made from `source`."""
        try:
            content = json.loads(self.path.read_bytes())
            files = [Path(entry["path"]) for entry in content["files"]]
            return files[0] if content == self._content(files, source) else None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None

    def source(self) -> Any:
        """What its files were made from, or None unless they are all as they were recorded."""
        try:
            source = json.loads(self.path.read_bytes())["source"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        return source if self.load(source) else None

    def exists(self) -> bool:
        """Whether the record exists, which is all that a record of no files says."""
        try:
            return bool(json.loads(self.path.read_bytes()) == self._content([], None))
        except (OSError, ValueError, RecursionError):
            return False

    def save(self, files: Sequence[Path], source: object = None) -> None:
        temporary = self.path.with_suffix(f".{os.urandom(8).hex()}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(self._content(files, source), indent=1))
            temporary.replace(self.path)
        except OSError as error:
            if not files:
                return  # That of the model's own record is warning enough.
            warn(
                f"{self.path.parent} cannot be written ({error.strerror}), so {files[0].name} will "
                "be looked up again at each start. Set LLAMALOOM_CACHE to a writable folder."
            )
        finally:
            with contextlib.suppress(OSError):
                temporary.unlink()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Wait for others who are making these files. Where that fails, work is only repeated."""
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                lock(stack.enter_context(self.path.with_suffix(".lock").open("ab")))
            yield

    def _content(self, files: Sequence[Path], source: object) -> dict[str, Any]:
        entries = []
        for file in files:
            status = file.stat()
            date = {"mtime_ns": status.st_mtime_ns} if self._dated else {}
            entries.append({"path": str(file), "size": status.st_size, **date})
        return {"version": VERSION, "key": self.key, "source": source, "files": entries}


def read_records(cache: Path) -> Iterator[tuple[Record, Any, list[Path]]]:
    """The valid records that have files, each with its source and those files."""
    for path in sorted((cache / "records").glob("*.json")):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            content = json.loads(path.read_bytes())
            key, source, entries = content["key"], content["source"], content["files"]
            record = Record(cache, "", {**key}, dated="mtime_ns" in entries[0])
            record.path = path
            if record.load(source):
                yield record, source, [Path(entry["path"]) for entry in entries]


def records_of(cache: Path, file: Path) -> list[tuple[Record, list[Path]]]:
    """The valid records of requests that `file` answers, each with all its files."""
    return [
        (record, files)
        for record, _, files in read_records(cache)
        if "repo" in record.key and files[0] == file
    ]
