"""All the inputs of a job, as one sequence of records."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from ...config.records import InputOptions
from ...errors import InputError
from .folders import IMAGE_SUFFIXES, FileRecords, expand
from .reading import FORMAT_OPTIONS, SUFFIXES, RecordFile
from .values import Row, Tell


class RecordSource:
    """The records of each input in turn, up to the limit.

    Files that a folder or a glob finds are left out if they are a job's own (`is_own`).
    """

    def __init__(
        self,
        options: InputOptions,
        wanted: Collection[str],
        tell: Tell,
        *,
        whole: bool,
        is_own: Callable[[Path], bool],
    ) -> None:
        self._options, self._tell = options, tell
        self.parts: list[RecordFile | FileRecords] = []
        found = _find(options, is_own)
        bases = [os.path.abspath(base) for base, _ in found.values()]
        with contextlib.ExitStack() as stack:
            for path, (_, files) in found.items():
                if _has_file_records(path, files, options):
                    self._mention_tables(path, files)
                    root = Path(os.path.commonpath(bases))
                    self.parts.append(FileRecords(path, files, root, options))
                    continue
                for name in ["-"] if path == "-" else map(str, files):
                    part = RecordFile(name, options, wanted, tell, whole=whole or len(found) > 1)
                    self.parts.append(stack.enter_context(contextlib.closing(part)))
            taken = {name for part in self.parts for name in part.takes}
            if idle := (FORMAT_OPTIONS - taken) & options.model_fields_set:
                raise InputError(f"{min(idle)} has no effect on {self.name}. Leave it out.")
            self._stack = stack.pop_all()
        counts = [part.count for part in self.parts if part.count is not None]
        self.count = min(sum(counts), options.limit or sum(counts)) if counts else None
        """None for a pipe that is read as it comes."""

    @property
    def name(self) -> str:
        return self.parts[0].name if len(self.parts) == 1 else "any of the inputs"

    @property
    def fields(self) -> dict[str, None]:
        """The names that any record has, in order."""
        return {name: None for part in self.parts for name in part.fields}

    @property
    def schema(self) -> Any:
        """Arrow's, if all inputs are Parquet files that agree on it."""
        first, *others = (part.schema for part in self.parts)
        return first if all(one is not None and one == first for one in others) else None

    @property
    def digest(self) -> str:
        digests = [part.digest for part in self.parts]
        if len(digests) == 1 and not self._options.limit:
            return digests[0]
        return hashlib.sha256(repr([digests, self._options.limit]).encode()).hexdigest()

    def rows(self) -> Iterator[Row]:
        return itertools.islice(self._all_rows(), self._options.limit)

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()

    def __enter__(self) -> "RecordSource":
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _all_rows(self) -> Iterator[Row]:
        for part in self.parts:
            folder = os.path.abspath(self._options.image_folder or part.folder)
            for row in part.rows():
                place = row.place or f"{part.name}, {part.unit} {row.line}"
                yield row._replace(place=place, folder=folder)

    def _mention_tables(self, path: str, files: list[Path]) -> None:
        if not self._options.format and any(one.suffix.lower() in SUFFIXES for one in files):
            self._tell(f"each file of {path} is one record; for their rows, give --input-format")


def _find(
    options: InputOptions, is_own: Callable[[Path], bool]
) -> dict[str, tuple[Path, list[Path]]]:
    """The folder and the files of each input. A file that two of them name counts for the first."""
    found, seen = {}, set[str]()
    for path in dict.fromkeys(options.path):
        base, files = Path(path).parent, [Path(path)]
        if expanded := path != "-" and expand(path):
            base, files = expanded[0], [one for one in expanded[1] if not is_own(one)]
            if not files:
                raise InputError(f"{path} has no file to read.")
        if files := [one for one in files if os.path.abspath(one) not in seen]:
            seen.update(map(os.path.abspath, files))
            found[path] = base, files
    return found


def _has_file_records(path: str, files: list[Path], options: InputOptions) -> bool:
    if options.format == "files" and path == "-":
        raise InputError("Standard input has no files. Name a folder or a glob with --input.")
    if options.format:
        return options.format == "files"
    return files != [Path(path)] or path.lower().endswith(IMAGE_SUFFIXES)
