"""A pipeline's output, in whichever format."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO

from ...config.records import Format, OutputOptions
from ...errors import InputError
from ...system.extras import require_extra
from .base import FORMULA, InputSchema, TableWriter, Writer
from .reading import SUFFIXES
from .values import as_json, as_text, encoded

_SUFFIXES: dict[str, Format] = {**SUFFIXES, ".txt": "lines", "": "jsonl"}
_NUMBER = re.compile(r" *[-+](\d[\d.,]*|\.\d+)([eE][-+]?\d+)?%? *")
# Another locale's spreadsheet would start a new cell at a semicolon.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')


def format_of(options: OutputOptions) -> Format:
    if form := options.format or _SUFFIXES.get(os.path.splitext(options.path)[1].lower()):
        if form == "parquet":
            require_extra("parquet", "pyarrow", "Parquet")
        return form
    raise InputError(
        f"The name {options.path} tells no format that is written. End it in .jsonl, .json, .csv, "
        ".tsv, .xlsx, .parquet or .txt, or give --output-format."
    )


def make_writer(
    form: Format, file: BinaryIO, source: InputSchema, columns: Sequence[str]
) -> Writer:
    if form == "parquet":
        from .parquet import ParquetWriter

        return ParquetWriter(file, source, columns)
    if form == "xlsx":
        from .xlsx_writing import XlsxWriter

        return XlsxWriter(file, source, columns)
    if form == "json":
        return _JsonArray(file, source, columns)
    kinds: dict[str, type[Writer]] = {"jsonl": _Json, "lines": _Lines, "csv": _Csv, "tsv": _Tsv}
    return kinds[form](file, source, columns)


class _Json(Writer):
    def write(self, record: Mapping[str, Any]) -> None:
        self._file.write(encoded(as_json(record) + "\n"))


class _JsonArray(Writer):
    _empty = True

    def write(self, record: Mapping[str, Any]) -> None:
        self._file.write(encoded(("[\n" if self._empty else ",\n") + as_json(record)))
        self._empty = False

    def finish(self) -> None:
        self._file.write(b"[]\n" if self._empty else b"\n]\n")


class _Lines(Writer):
    def write(self, record: Mapping[str, Any]) -> None:
        text = as_text(record[self._columns[-1]]).replace("\r", r"\r").replace("\n", r"\n")
        self._file.write(encoded(text + "\n"))


class _Csv(TableWriter):
    delimiter = ","

    def _row(self, values: Iterable[Any]) -> None:
        self._file.write(encoded((self.delimiter.join(map(_cell, values)) or '""') + "\r\n"))


class _Tsv(_Csv):
    delimiter = "\t"


def _cell(value: Any) -> str:
    text = as_text(value)
    if FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
