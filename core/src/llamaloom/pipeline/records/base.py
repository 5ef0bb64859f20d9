"""The base class of the output formats' writers."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Protocol


class InputSchema(Protocol):
    """The input's field names and Arrow schema, which a `RecordSource` learns as it reads."""

    fields: dict[str, None]
    schema: Any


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
