"""One file of records, in whichever format."""

import contextlib
import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, cast

from ...config.records import Format, InputOptions
from ...errors import InputError
from ...hookspecs.cells import Notations
from ...hookspecs.templates import plain_name
from ...system.extras import require_extra
from ...system.text import decode_lines, unicode_encoding
from .json import read_json, read_json_lines
from .layout import SAMPLE_LINES, is_table
from .tables import read_table
from .values import ENCODING_REMEDY, LONGEST_LINE, Row, Tell

SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".xlsx": "xlsx",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
}
LONGEST_DOCUMENT = 1 << 30
_START = 1 << 16
_PACKED = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted spreadsheet. Save it as XLSX with no password",
    b"\x1f\x8b": "compressed. Unpack it, or pipe it in through zcat",
}
_ZIP, _PARQUET = b"PK\3\4", b"PAR1"
_FOR_TABLES = {"delimiter", "header_line", "quotes"}
FORMAT_OPTIONS = {*_FOR_TABLES, "encoding", "sheet"}
_TAKEN = {
    "csv": {*_FOR_TABLES, "encoding"},
    "tsv": {*_FOR_TABLES, "encoding"},
    "xlsx": {"header_line", "sheet"},
    "parquet": set(),
}
_UNITS = {"parquet": "row", "xlsx": "row", "json": "item"}
_ARRAY = re.compile(r"\s*\[\s*(\{|\]\s*$)")
_NAMES = {"csv": "a table", "lines": "lines of text"}


def digest_of(file: BinaryIO) -> str:
    digest, _ = hashlib.sha256(), file.seek(0)
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.hexdigest()


class RecordFile:
    """A file's records. A file is scanned once at the start, and a pipe if needed `whole`."""

    _file: BinaryIO

    def __init__(
        self, path: str, options: InputOptions, wanted: Collection[str], tell: Tell, *, whole: bool
    ) -> None:
        self._path, self._options, self._wanted, self._tell = path, options, wanted, tell
        self.name = "standard input" if path == "-" else path
        self.folder = Path(path).parent
        self._sheet: list[Row] | None = None
        self.fields: dict[str, None] = {}
        """The names that any record has, in order."""
        self.count: int | None = None
        """None for a pipe that is read as it comes."""
        self.digest = ""
        """Of the records as they were read."""
        self.schema: Any = None
        """Arrow's, for Parquet."""
        self._notations = Notations(options.notation())
        with contextlib.ExitStack() as self._stack:
            self._open(whole=whole)
            self._stack = self._stack.pop_all()

    def rows(self) -> Iterator[Row]:
        """The rows, each with the notations of the whole file, or of a pipe's rows so far."""
        with self._reopened():
            rows = self._parsed() if self.count is not None else self._learning()
            if self.count is None and self._format in ("csv", "tsv"):
                rows = _read_ahead(rows)
            for row in rows:
                yield Row(row.line, row.values, row.fault, self._notations)

    @contextlib.contextmanager
    def _reopened(self) -> Iterator[None]:
        """A file is closed between its readings, since a job may have thousands."""
        if not self._file.closed:
            yield
            return
        with open(self._path, "rb") as self._file:
            yield

    def _learning(self) -> Iterator[Row]:
        wanted = set(map(plain_name, self._wanted))
        for row in self._parsed():
            for name, value in () if row.fault else row.values.items():
                if plain_name(name) in wanted:
                    self._notations = self._notations.after(value, (name,))
            yield row

    def _parsed(self) -> Iterator[Row]:
        if self.count is not None:
            self._file.seek(0)
        if self._format == "parquet":
            require_extra("parquet", "pyarrow", "Parquet")
            from .parquet import read_parquet

            self.schema, rows = read_parquet(self._file, self.name)
            self.fields |= dict.fromkeys(self.schema.names)
            return rows
        if self._format == "xlsx":
            from .xlsx_reading import read_xlsx

            if self._sheet is None:
                given = self._file, self._wanted, self._options, self.name, self._tell
                names, self._sheet = read_xlsx(*given)
                self.fields |= dict.fromkeys(names)
            return iter(self._sheet)
        longest = LONGEST_DOCUMENT if self._format == "json" else LONGEST_LINE
        decoded = decode_lines(
            self._file, self._encoding, self.name, ENCODING_REMEDY, max_length=longest
        )
        lines = (line.lstrip("\ufeff") for line in decoded)  # Joined files have a mark each.
        if self._format == "json":
            return read_json("".join(lines), self._wanted, self.name, self._tell)
        if self._format == "jsonl":
            return read_json_lines(lines, self.name)
        if self._format == "lines":
            numbered = enumerate(lines, 1)
            return (Row(n, {"text": line.rstrip("\n")}) for n, line in numbered if line.strip())
        return read_table(
            lines, self._wanted, self._options, self.name, tell=self._tell, fields=self.fields
        )

    def check_unchanged(self) -> None:
        with self._reopened():
            if digest_of(self._file) != self._bytes:
                raise InputError(f"{self.name} changed while it was being read. Run the job again.")

    def close(self) -> None:
        self._stack.close()

    def _open(self, *, whole: bool) -> None:
        path = self._path
        try:
            file = open(0 if path == "-" else path, "rb", _START, closefd=path != "-")  # noqa: SIM115
        except OSError as error:
            raise InputError(f"{self.name} cannot be read: {error.strerror}.") from None
        assert isinstance(file, io.BufferedReader)
        self._file = file
        named = cast(Format | None, self._options.format)
        if not named and not path.lower().endswith(".json"):  # That is often JSON Lines.
            named = SUFFIXES.get(os.path.splitext(path)[1].lower())
        piped = not file.seekable() or file.tell()
        live = piped and not whole and named not in ("parquet", "xlsx", "json")
        if live:
            start = file.peek()
            live = not (start.startswith((_ZIP, _PARQUET)) or _ARRAY.match(start.decode("latin-1")))
        if not live:  # Closing a pipe would wait for the thread that reads it.
            self._stack.enter_context(file)
        if piped and not live:
            copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file = cast(BinaryIO, copy)  # On Windows it is a wrapper.
            shutil.copyfileobj(file, self._file)
            self._file.seek(0)
        self._recognize(named, file.peek() if live else self._file.read(_START))
        if not live:
            self._survey()
        if not piped and path != "-":
            file.close()

    def _recognize(self, named: Format | None, start: bytes) -> None:
        for mark, what in _PACKED.items():
            if start.startswith(mark):
                raise InputError(f"{self.name} is {what}.")
        self._encoding = self._options.encoding or unicode_encoding(start)
        if start.startswith(_ZIP) and not self._options.format:
            named = "xlsx"
        self._format: Format = named or self._guess(start)
        self.unit = _UNITS.get(self._format, "line")
        self.takes = _TAKEN.get(self._format, {"encoding"})
        """The options that mean something to its format."""
        if not named and self._format in _NAMES:
            self._tell(f"{self.name} is read as {_NAMES[self._format]} (see --input-format)")

    def _guess(self, start: bytes) -> Format:
        if start.startswith(_PARQUET):
            return "parquet"
        text = start.decode(self._encoding, "replace").lstrip("\ufeff")
        first, _, rest = text.strip().partition("\n")
        if self._path.lower().endswith(".json"):
            if not rest and self._file.seekable():  # The first line may be longer than `start`.
                self._file.seek(0)
                self._file.readline(LONGEST_LINE)
                is_lines = self._file.read(_START).lstrip().startswith(b"{")
            else:
                is_lines = first.rstrip().endswith("}")
            return "jsonl" if is_lines and first.startswith("{") else "json"
        if _ARRAY.match(text) or first.strip() == "{":
            return "json"
        if first.startswith("{"):
            return "jsonl"
        if _FOR_TABLES & self._options.model_fields_set:
            return "csv"
        lines = list(io.StringIO(text.replace("\0", ""), newline=None))
        return "csv" if is_table(lines[:SAMPLE_LINES], self._wanted, self.name) else "lines"

    def _survey(self) -> None:
        self.count, self._bytes = 0, digest_of(self._file)
        first_bad: Row | None = None
        readable, digest = False, hashlib.sha256()
        for row in self._learning():
            digest.update(row.as_bytes())
            self.count += 1
            if not row.fault:
                self.fields |= dict.fromkeys(row.values)
                readable = True
            elif first_bad is None:
                first_bad = row
        if first_bad and not readable:
            raise InputError(
                f"No record of {self.name} can be read as {self._format} (see --input-format). "
                f"{self.unit.title()} {first_bad.line}: {first_bad.fault}"
            )
        if any(given := (self._options.decimal_mark, self._options.date_order)):
            digest.update(repr(given).encode())
        self.digest = digest.hexdigest()
        self._tell = lambda _: None  # All has been said.


def _read_ahead(rows: Iterator[Row]) -> Iterator[Row]:
    """The rows, of which those in a table's sample are all read before the first is given."""
    sample = []
    for row in rows:
        sample.append(row)
        if row.line >= SAMPLE_LINES:
            break
    yield from sample
    yield from rows
