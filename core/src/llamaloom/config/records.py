"""The options of a pipeline's input and output."""

import codecs
from typing import Any, Literal

from pydantic import field_validator

from .base import Options, option
from .notation import MARKS, ORDERS, CellNotation

Format = Literal["jsonl", "json", "csv", "tsv", "xlsx", "parquet", "lines"]
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t"}


class InputOptions(Options):
    """The paths, format and notation of a pipeline's inputs."""

    path: list[str] = option(
        ["-"],
        "-i --input",
        "a file of records, or a folder or a quoted glob whose files are records; - is standard "
        "input",
        metavar="PATH",
        min_length=1,
    )
    limit: int | None = option(
        None, "--limit", "try only the first N records; a finished output stays", ge=1, lt=1 << 63
    )
    format: Literal[Format, "files"] | None = option(
        None, "--input-format", "by default what the name or the first lines say"
    )
    sheet: str | None = option(
        None, "--sheet", "of a workbook; by default the one that has the fields", metavar="NAME"
    )
    image_folder: str | None = option(
        None,
        "--image-folder",
        "where the images that records name are; by default the input's folder",
        metavar="FOLDER",
    )
    encoding: str | None = option(
        None, "--encoding", "by default UTF-8, or what a byte-order mark says", metavar="NAME"
    )
    delimiter: str | None = option(
        None, "--delimiter", "between a table's cells; by default , ; | or a tab", metavar="CHAR"
    )
    header_line: int | None = option(
        None, "--header-line", "the line of a table's header; by default it is looked for", ge=1
    )
    quotes: bool = option(True, "--quotes", "a table's cells may be in double quotes")
    decimal_mark: Literal["point", "comma"] | None = option(
        None, "--decimal-mark", "for numbers like 1,200; by default what their column shows"
    )
    date_order: Literal["dmy", "mdy", "ymd"] | None = option(
        None, "--date-order", "for dates like 01/02/2024; by default what their column shows"
    )

    def notation(self) -> CellNotation:
        """What these options say of every column."""
        marks = {"point": ".", "comma": ",", None: MARKS}[self.decimal_mark]
        orders = [self.date_order] if self.date_order else ORDERS
        return CellNotation(frozenset(marks), frozenset(orders))

    @field_validator("path", mode="before")
    @classmethod
    def _one_or_several(cls, given: Any) -> Any:
        paths = [given] if isinstance(given, str) else given
        if isinstance(paths, list) and any(one == "" or "\0" in str(one) for one in paths):
            raise ValueError("should name a file, a folder or a glob")
        return paths

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "ascii")  # Some codecs are not for text.
        except (LookupError, UnicodeError):
            raise ValueError("should be an encoding like utf-8, cp1252 or shift_jis") from None
        return codecs.lookup(name).name if name else None

    @field_validator("delimiter", mode="before")
    @classmethod
    def _one_character(cls, given: Any) -> Any:
        mark = _DELIMITERS.get(str(given), given)
        if isinstance(mark, str) and (len(mark) != 1 or mark in '"\r\n\0 '):
            raise ValueError("should be one character, or tab")
        return mark


class OutputOptions(Options):
    """The path and format of a pipeline's output."""

    path: str = option(
        "-", "-o --output", "where they go; - is standard output", metavar="PATH", min_length=1
    )
    format: Format | None = option(
        None, "--output-format", "by default what the name says, or jsonl for standard output"
    )
