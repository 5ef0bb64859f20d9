"""Finds the files of a folder or a glob, and reads each as one record."""

import glob
import hashlib
import io
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...config.records import InputOptions
from ...errors import InputError
from ...hookspecs.cells import Notations
from ...system.text import decode_lines, unicode_encoding
from .values import ENCODING_REMEDY, LONGEST_LINE, Row

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm")
_LITTER = re.compile(r"~\$.*|Thumbs\.db|desktop\.ini")  # Of Office and of Windows.


def expand(path: str) -> tuple[Path, list[Path]] | None:
    """A folder or a glob's fixed start, and its visible files in order. None for anything else."""
    if os.path.isdir(path):
        base, pattern = Path(path), "**"
    elif os.path.lexists(path) or not re.search(r"[*?[]", path):
        return None
    else:
        base = next((one for one in Path(path).parents if one.is_dir()), Path())
        pattern = str(Path(path).relative_to(base))
    found = (base / one for one in glob.iglob(pattern, root_dir=base, recursive=True))
    return base, sorted(one for one in found if one.is_file() and not _LITTER.fullmatch(one.name))


class FileRecords:
    """Files as records: `path` is the name within `root`, and `text` the content.

    An image has no `text`.
    """

    schema: Any = None
    unit = "file"
    takes = frozenset({"encoding"})

    def __init__(self, name: str, files: Sequence[Path], root: Path, options: InputOptions) -> None:
        self.name, self.folder, self._files, self._options = name, root, files, options
        self.count: int | None = len(files)
        self.fields: dict[str, None] = {}
        self._statuses, digest = self._stat(), hashlib.sha256()
        for row in self.rows():
            digest.update(row.as_bytes())
            self.fields |= dict.fromkeys(("path", "text") if row.fault else row.values)
        digest.update(repr((options.decimal_mark, options.date_order)).encode())
        self.digest = digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        notations = Notations(self._options.notation())
        for number, file in enumerate(self._files, 1):
            values, fault = {"path": Path(os.path.relpath(file, self.folder)).as_posix()}, None
            try:
                if file.suffix.lower() not in IMAGE_SUFFIXES:
                    values["text"] = self._text(file)
            except InputError as error:
                fault = str(error)
            except OSError as error:
                fault = f"It cannot be read: {error.strerror}."
            yield Row(number, values, fault, notations, str(file))

    def check_unchanged(self) -> None:
        if self._stat() != self._statuses:
            raise InputError(f"{self.name} changed while it was being read. Run the job again.")

    def close(self) -> None:
        """No file is held open."""

    def _text(self, file: Path) -> str:
        with file.open("rb") as opened:
            data = opened.read(LONGEST_LINE + 1)
        if data.startswith((b"%PDF-", b"PK\3\4")):
            raise InputError("It is a PDF, an Office document or an archive. Save it as text.")
        if len(data) > LONGEST_LINE:
            raise InputError(f"It has over {LONGEST_LINE >> 20} MiB. Split it.")
        encoding = self._options.encoding or unicode_encoding(data)
        lines = decode_lines(io.BytesIO(data), encoding, "In it", ENCODING_REMEDY)
        return "".join(lines).removeprefix("\ufeff")

    def _stat(self) -> list[tuple[int, int]]:
        return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, self._files)]
