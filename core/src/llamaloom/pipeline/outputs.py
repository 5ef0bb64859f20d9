"""A job's output and its file of failures, which replace only what a job wrote."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from ..system.files import copy_permissions
from .records.reading import digest_of

_OWNER = 0o600


def failures_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.failed.jsonl")


def trial_of(output: Path) -> Path:
    return output.with_name(f"{output.stem}.trial{output.suffix}")


def content_digest(path: Path) -> str | None:
    """A file's digest, or None if it is missing or empty and so has nothing to lose."""
    try:
        with path.open("rb") as file:
            return digest_of(file) if file.read(1) else None
    except FileNotFoundError:
        return None


class Outputs:
    """A job's output and failure files, which have the suffix `.partial` until it ends."""

    def __init__(self, path: Path) -> None:
        self.path, self.failures = path, failures_of(path)
        self._partial = {one: Path(f"{one}.partial") for one in (path, self.failures)}
        self.paths = [*self._partial, *self._partial.values()]

    def digests(self) -> list[str]:
        """The digests of the two files as they are."""
        return list(filter(None, map(content_digest, self._partial)))

    def check_replaceable(self, written: Collection[str], *, begun: bool) -> None:
        """Refuse files whose digests are not among those `written`.

        Once a job has `begun` here, the partial files are its own.
        """
        for path in self._partial if begun else self.paths:
            if content_digest(path) not in (None, *written):
                cause = "has been edited" if written else "exists already"
                raise InputError(
                    f"{path} {cause}, and its content would be lost. Move it, name another "
                    "--output, or replace it with --restart."
                )

    def share_permissions(self, path: Path) -> None:
        """A file that holds the output's records is no more readable than the output."""
        copy_permissions(self.path, path, adding=_OWNER)

    @contextlib.contextmanager
    def unfinished(self, path: Path) -> Iterator[BinaryIO]:
        """If the job stops, what the partial file holds stays there to be looked at."""
        partial = self._partial[path]
        try:
            with partial.open("w+b") as file:
                self.share_permissions(partial)
                yield file
                file.flush()
                os.fsync(file.fileno())
        finally:
            with contextlib.suppress(OSError):
                if not partial.stat().st_size:
                    partial.unlink()

    def publish(self, replaceable: Collection[str]) -> list[str | None]:
        """Give both files their names, and return their digests."""
        digests = list(map(content_digest, self._partial.values()))
        for path, digest in zip(self._partial, digests, strict=True):
            if content_digest(path) not in (None, digest, *replaceable):
                raise InputError(
                    f"{path} is not what this job wrote, and its content would be lost. The "
                    "results are kept: move that file, and run the same command again."
                )
        self._partial[self.path].touch()
        for path, partial in reversed(self._partial.items()):
            if partial.exists():
                copy_permissions(path if path.exists() else self.path, partial)
                partial.replace(path)
            else:
                path.unlink(missing_ok=True)
        return digests
