"""A pipeline's output, in whichever format."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from ...config.records import Format, OutputOptions
from ...errors import InputError
from ...system.extras import require_extra
from .base import InputSchema, Writer
from .reading import SUFFIXES
from .values import as_json, as_text, encoded

_SUFFIXES: dict[str, Format] = {**SUFFIXES, ".txt": "lines", "": "jsonl"}
_FORMULA = re.compile(r"[\t\r]|[\s\ufeff]*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r" *[-+](\d[\d.,]*|\.\d+)([eE][-+]?\d+)?%? *")
# Another locale's spreadsheet would start a new cell at a semicolon.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def format_of(options: OutputOptions) -> Format:
    if form := options.format or _SUFFIXES.get(os.path.splitext(options.path)[1].lower()):
        if form == "parquet":
            require_extra("parquet", "pyarrow", "Parquet")
        return form
    raise InputError(
        f"The name {options.path} tells no format that is written. End it in .jsonl, .csv, .tsv, "
        ".parquet or .txt, or give --output-format."
    )


def make_writer(
    form: Format, file: BinaryIO, source: InputSchema, columns: Sequence[str]
) -> Writer:
    if form == "parquet":
        from .parquet import ParquetWriter

        return ParquetWriter(file, source, columns)
    kinds: dict[str, type[Writer]] = {"jsonl": _Json, "lines": _Lines, "csv": _Csv, "tsv": _Tsv}
    return kinds[form](file, source, columns)


class _Json(Writer):
    def write(self, record: Mapping[str, Any]) -> None:
        self._file.write(encoded(as_json(record) + "\n"))


class _Lines(Writer):
    def write(self, record: Mapping[str, Any]) -> None:
        text = as_text(record[self._columns[-1]]).replace("\r", r"\r").replace("\n", r"\n")
        self._file.write(encoded(text + "\n"))


class _Csv(Writer):
    delimiter = ","
    _header: dict[str, None] | None = None

    def write(self, record: Mapping[str, Any]) -> None:
        header = self._header or self._start(record)
        if extra := record.keys() - header.keys():
            raise InputError(f"Its field {min(extra)!r} is not in the header, which is written.")
        self._row(record.get(name) for name in header)

    def finish(self) -> None:
        if self._header is None:
            self._start({})

    def _start(self, first: Iterable[str]) -> dict[str, None]:
        """Write the header. Of a pipe's records, only the first is known at this point."""
        own = [name for name in (*self._source.fields, *first) if name not in self._columns]
        self._header = dict.fromkeys([*own, *self._columns])
        self._row(self._header)
        return self._header

    def _row(self, values: Iterable[Any]) -> None:
        self._file.write(encoded((self.delimiter.join(map(_cell, values)) or '""') + "\r\n"))


class _Tsv(_Csv):
    delimiter = "\t"


def _cell(value: Any) -> str:
    text = as_text(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
