"""The base class of the output formats' writers."""

import abc
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, BinaryIO, Protocol

from ...errors import InputError

FORMULA = re.compile(r"[\t\r]|[\s\ufeff]*[=+\-@＝＋－＠]")
"""The start of a text that a spreadsheet may take for a formula."""


class InputSchema(Protocol):
    """The input's field names and Arrow schema, which a `RecordSource` learns as it reads."""

    @property
    def fields(self) -> dict[str, None]: ...

    @property
    def schema(self) -> Any: ...


class Writer(abc.ABC):
    """Writes records to a file in one format."""

    def __init__(self, file: BinaryIO, source: InputSchema, columns: Sequence[str]) -> None:
        """`columns` names the fields that the steps add."""
        self._file, self._source, self._columns = file, source, columns

    @abc.abstractmethod
    def write(self, record: Mapping[str, Any]) -> None:
        """Write one record. An InputError fails that record alone."""

    def finish(self) -> None:  # noqa: B027
        """Complete the file, after its last record."""

    def close(self) -> None:  # noqa: B027
        """Free the writer's resources, and leave the file open."""


class TableWriter(Writer):
    """Writes a header, and then a row for each record."""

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

    @abc.abstractmethod
    def _row(self, values: Iterable[Any]) -> None: ...
