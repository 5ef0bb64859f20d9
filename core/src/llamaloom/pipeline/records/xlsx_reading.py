"""Reads a table from a sheet of an XLSX workbook."""

import contextlib
import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils.cell import get_column_letter, range_boundaries
from openpyxl.xml.constants import MAX_ROW, SHEET_MAIN_NS

from ...config.records import InputOptions
from ...errors import InputError, did_you_mean
from ...hookspecs.templates import plain_name
from .layout import SAMPLE_LINES, find_layout
from .values import Row, Tell, as_text, repeated

MAX_UNPACKED_BYTES = 1 << 30
_TAG = f"{{{SHEET_MAIN_NS}}}"
_ESCAPE = re.compile(r"_x(00[01][0-9A-F]|005F|FFF[EF])_")

Cells = dict[int, Any]
"""The values of a row's cells that are not empty, by column. The first column is 1."""
Merged = dict[tuple[int, int], int]
"""The last row of each merged range, by the row and column of its first cell."""


class _ErrorValue(str):
    """What a formula that failed shows, such as #N/A."""


def read_xlsx(
    file: BinaryIO, wanted: Collection[str], options: InputOptions, name: str, tell: Tell
) -> tuple[list[str], list[Row]]:
    """The names in the header of the sheet that has the records, and its rows."""
    with _explained(name), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # openpyxl warns of all that it would not write back.
        with zipfile.ZipFile(file) as archive:
            if sum(one.file_size for one in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise InputError(f"{name} unpacks to more than 1 GiB. Save it as CSV.")
            never_calculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _chosen(book.worksheets, wanted, options, name, tell)
        if sheet is None:
            return [], []
        merged = _scan(sheet, name, never_calculated=never_calculated)
        rows = {number: cells for number, cells in _rows(sheet) if cells}
    if not (layout := find_layout(_sample(rows, options), wanted, _as_csv(options), name)):
        return [], []
    if min(rows) < layout.line and not options.header_line:
        tell(f"the header of {name} is row {layout.line}, and what is above it is left out")
    return _table(rows, merged, layout.line, wanted, name)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises all kinds.
        raise InputError(
            f"{name} cannot be read as an XLSX spreadsheet: {error!s:.200}. Save it as XLSX or "
            "CSV, or unpack it if it is a ZIP archive."
        ) from None


def _chosen(
    sheets: list[Any], wanted: Collection[str], options: InputOptions, name: str, tell: Tell
) -> Any:
    """The sheet that is named, or the one visible sheet that names most of the wanted fields."""
    titles = {sheet.title: sheet for sheet in sheets}
    if options.sheet is not None:
        if options.sheet not in titles:
            raise InputError(
                f"{name} has no sheet {options.sheet!r}.{did_you_mean(options.sheet, titles)} "
                f"It has: {', '.join(titles)}."
            )
        return titles[options.sheet]
    names, matched = set(map(plain_name, wanted)), {}
    for sheet in (one for one in sheets if one.sheet_state == "visible"):
        filled = (cells.values() for _, cells in _rows(sheet) if cells)
        if start := list(itertools.islice(filled, 20 + (options.header_line or 0))):
            found = (names.intersection(plain_name(as_text(v)) for v in row) for row in start)
            matched[sheet.title] = max(map(len, found))
    best = [title for title, count in matched.items() if count == max(matched.values())]
    if len(best) > 1:
        raise InputError(
            f"The records of {name} may be in the sheet {' or '.join(map(repr, best))}. Say which "
            "with --sheet."
        )
    if len(matched) > 1:
        tell(f"of {name}, only the sheet {best[0]!r} is read (see --sheet)")
    return titles[best[0]] if best else None


def _rows(sheet: Any) -> Iterator[tuple[int, Cells]]:
    sheet.reset_dimensions()  # Some programs state a size that is too small.
    for number, cells in enumerate(itertools.islice(sheet.iter_rows(), MAX_ROW), 1):
        yield number, {one.column: _value(one) for one in cells if one.value not in (None, "")}


def _value(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return _ErrorValue(value)
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value)
        return re.sub(r"\r\n?", "\n", text)
    if isinstance(value, datetime.datetime):
        is_day = value.time() == datetime.time() and "h" not in cell.number_format.lower()
        return value.date() if is_day else value
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, float):  # A spreadsheet shows 15 digits, so 0.1 + 0.2 is 0.3.
        value = int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.15g}")
    if type(value) is int and re.fullmatch("00+", cell.number_format):  # A code, such as 00123.
        return str(value).zfill(len(cell.number_format))
    return value


def _scan(sheet: Any, name: str, *, never_calculated: bool) -> Merged:
    """Find the merged cells, and refuse a formula with no result. openpyxl streams neither."""
    merged: Merged = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == f"{_TAG}c" and element.find(f"{_TAG}f") is not None:
                result = element.findtext(f"{_TAG}v")
                missing = not result and element.get("t") not in ("str", "inlineStr")
                if missing or (never_calculated and result == "0"):  # XlsxWriter's placeholder.
                    raise InputError(
                        f"{name}, cell {element.get('r')}: its formula has no saved result. Open "
                        "the file in a spreadsheet program, and save it."
                    )
            elif element.tag == f"{_TAG}mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merged[first or 1, column or 1] = last or MAX_ROW
            elif element.tag == f"{_TAG}row":
                element.clear()
    return merged


def _as_csv(options: InputOptions) -> InputOptions:
    return InputOptions(delimiter=",", header_line=options.header_line)


def _sample(rows: dict[int, Cells], options: InputOptions) -> list[str]:
    """The first rows as lines of CSV, so that the header is found as in any table."""
    last = min(SAMPLE_LINES + (options.header_line or min(rows, default=0)), max(rows, default=0))
    width = max((max(cells) for number, cells in rows.items() if number <= last), default=0)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for number in range(1, last + 1):
        cells = rows.get(number, {})
        texts = (as_text(cells.get(column)) for column in range(1, width + 1 if cells else 0))
        writer.writerow(" ".join(one.replace("\0", "").split())[:200] for one in texts)
    return text.getvalue().splitlines(keepends=True)


def _table(
    rows: dict[int, Cells], merged: Merged, top: int, wanted: Collection[str], name: str
) -> tuple[list[str], list[Row]]:
    """The header starts in row `top`. A cell that is merged downwards counts in each row."""
    top = max([top, *(last for (first, _), last in merged.items() if first == top)])
    spanning: dict[int, tuple[int, Any]] = {}
    header: Cells = {}
    body: list[tuple[int, Cells]] = []
    for number in sorted({*rows, top}):
        own = rows.get(number, {})
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        cells = own | {column: value for column, (_, value) in spanning.items()}
        spanning |= {c: (merged[number, c], v) for c, v in own.items() if (number, c) in merged}
        if number == top:
            header = cells
        elif number > top and any(as_text(value).strip() for value in own.values()):
            body += [] if cells == header and len(header) > 1 else [(number, cells)]
    named = {c: text for c in sorted(header) if (text := as_text(header[c]).strip())}
    used = sorted({*named, *(column for _, cells in body for column in cells)})
    names = {column: named.get(column, f"column_{column}") for column in used}
    if twice := repeated(names.values()):
        raise InputError(f"{name}, row {top}: Two columns are named {twice!r}. Rename one.")
    read = [c for c, one in names.items() if plain_name(one) in map(plain_name, wanted)]

    def row(number: int, cells: Cells) -> Row:
        values = {one: cells.get(c, "") for c, one in names.items() if c in named or c in cells}
        for column in (one for one in read if isinstance(cells.get(one), _ErrorValue)):
            place = f"{get_column_letter(column)}{number}"
            return Row(number, values, f"Its cell {place} shows the error {cells[column]}.")
        return Row(number, values)

    return list(named.values()), [row(number, cells) for number, cells in body]
