"""Writes records as an XLSX workbook of one sheet."""

import datetime
import decimal
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.writer.excel import ExcelWriter
from openpyxl.xml.constants import MAX_COLUMN, MAX_ROW

from ...errors import InputError
from .base import FORMULA, InputSchema, TableWriter
from .values import as_text, encoded

_MAX_CELL = 32767
_MAX_EXACT = 10**15
_ZIP_EPOCH = datetime.datetime(1980, 1, 1)
# What XML cannot hold, and the underscore of a text that looks like the escape for that.
_ESCAPED = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class XlsxWriter(TableWriter):
    """Writes XLSX, in which a text is always a text cell. The same records give the same bytes."""

    def __init__(self, file: BinaryIO, source: InputSchema, columns: Sequence[str]) -> None:
        super().__init__(file, source, columns)
        self._book, self._rows = openpyxl.Workbook(write_only=True), 0
        self._book.properties.created = self._book.properties.modified = _ZIP_EPOCH
        self._sheet = self._book.create_sheet("Records")
        self._sheet.freeze_panes = "A2"

    def finish(self) -> None:
        super().finish()
        with tempfile.TemporaryFile() as dated:
            ExcelWriter(self._book, zipfile.ZipFile(dated, "w")).save()
            with zipfile.ZipFile(dated) as parts, zipfile.ZipFile(self._file, "w") as archive:
                for part in parts.infolist():
                    undated = zipfile.ZipInfo(part.filename)
                    undated.compress_type, undated.file_size = zipfile.ZIP_DEFLATED, part.file_size
                    with parts.open(part) as source, archive.open(undated, "w") as target:
                        shutil.copyfileobj(source, target)

    def close(self) -> None:
        if not self._sheet.closed:
            self._sheet.close()

    def _row(self, values: Iterable[Any]) -> None:
        cells = list(map(self._cell, values))
        if self._rows == MAX_ROW or len(cells) > MAX_COLUMN:
            raise InputError(
                f"A sheet holds {MAX_ROW:,} rows of {MAX_COLUMN:,} cells. Write another format."
            )
        self._sheet.append(cells)
        self._rows += 1

    def _cell(self, value: Any) -> Any:
        if value is None or _has_a_cell_type(value):
            return float(value) if isinstance(value, float) else value
        text = _ESCAPED.sub(lambda c: f"_x{ord(c[0]):04X}_", encoded(as_text(value)).decode())
        if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CELL:
            raise InputError(
                f"A value has {length:,} characters, and a cell holds {_MAX_CELL:,}. Write "
                "another format."
            )
        cell = WriteOnlyCell(self._sheet, text)
        cell.data_type = "s"  # openpyxl would take =A1 for a formula, and #N/A for an error.
        if FORMULA.match(text):
            cell.quotePrefix = True  # So that it stays text when it is edited.
        return cell if text else None


def _has_a_cell_type(value: Any) -> bool:
    """Whether a spreadsheet holds it as it is. Numbers have 15 digits, and times no zone."""
    if isinstance(value, decimal.Decimal):
        return value.is_finite() and len(value.normalize().as_tuple().digits) <= 15
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, datetime.date | datetime.time):
        return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900
    return isinstance(value, int) and abs(value) < _MAX_EXACT
