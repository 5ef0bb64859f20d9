"""Reads and writes Parquet, a few rows at a time."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError
from .base import InputSchema, Writer
from .values import MAX_DEPTH, Row, as_text, encoded, repeated

_BATCH_ROWS = 1024
_GROUP_BYTES = 16 << 20
_UNFIT = (pa.ArrowException, OverflowError, UnicodeError, TypeError, ValueError)


def read_parquet(file: BinaryIO, name: str) -> tuple[Any, Iterator[Row]]:
    """A Parquet file's schema and rows."""
    with _explained(name):
        reader = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
        names = reader.schema_arrow.names
    if (twice := repeated(names)) is not None:
        raise InputError(f"{name} has two columns named {twice!r}.")
    types = [field.type for field in reader.schema_arrow]
    for _ in range(MAX_DEPTH):
        types = [kind.field(n).type for kind in types for n in range(kind.num_fields)]
    if types:
        raise InputError(f"{name} has a column that is nested more than {MAX_DEPTH} deep.")

    def rows() -> Iterator[Row]:
        before = 0
        with _explained(name):
            for batch in reader.iter_batches(_BATCH_ROWS, use_threads=False):
                for values in zip(*map(_values, batch.columns), strict=True):
                    yield Row(before := before + 1, dict(zip(names, values, strict=True)))

    return reader.schema_arrow, rows()


def _values(column: Any) -> Any:
    """Python's times have no nanoseconds, so those that do are text."""
    try:
        if column.type == pa.time64("ns"):
            column = column.cast(pa.time64("us"))
        return column.to_pylist()
    except (ValueError, OverflowError):
        return column.cast(pa.string()).to_pylist()


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{name} cannot be read as Parquet: {error!s:.200}") from None


class ParquetWriter(Writer):
    """Writes Parquet. Rows wait in a temporary file until the columns' types are known.

    A column whose values fit no one type holds them as text.
    """

    def __init__(self, file: BinaryIO, source: InputSchema, columns: Sequence[str]) -> None:
        super().__init__(file, source, columns)
        self._waiting, self._batches = tempfile.TemporaryFile(), 0  # noqa: SIM115
        self._rows: list[Mapping[str, Any]] = []
        self._types: dict[str, Any] = {}
        """None for text that stands for other values."""

    def write(self, record: Mapping[str, Any]) -> None:
        self._rows.append(record)
        if len(self._rows) == _BATCH_ROWS:
            self._set_aside()

    def finish(self) -> None:
        self._set_aside()
        names = [name for name in self._source.fields | self._types if name not in self._columns]
        types = {name: self._types.get(name, pa.null()) for name in (*names, *self._columns)}
        types |= {field.name: field.type for field in self._source.schema or ()}
        for rows in self._read_back():
            for name, kind in types.items():
                try:
                    _array(rows, name, kind)
                except _UNFIT:
                    types[name] = None
        types = {name: kind if _storable(kind) else None for name, kind in types.items()}
        schema = pa.schema([(name, kind or pa.string()) for name, kind in types.items()])
        with pq.ParquetWriter(self._file, schema) as writer:
            group: list[Any] = []
            for number, rows in enumerate(self._read_back(), 1):
                arrays = [_array(rows, name, kind) for name, kind in types.items()]
                group.append(pa.record_batch(arrays, schema=schema))
                if number == self._batches or sum(one.nbytes for one in group) > _GROUP_BYTES:
                    writer.write_table(pa.Table.from_batches(group))
                    group = []

    def close(self) -> None:
        self._waiting.close()

    def _set_aside(self) -> None:
        rows, self._rows = self._rows, []
        for name in dict.fromkeys(name for row in rows for name in row):
            if (before := self._types.get(name, pa.null())) is not None:
                try:
                    kinds = before, pa.array([row.get(name) for row in rows]).type
                    schemas = [pa.schema([("value", kind)]) for kind in kinds]
                    joint = pa.unify_schemas(schemas, promote_options="permissive")
                    self._types[name] = joint.types[0]
                except _UNFIT:
                    self._types[name] = None
        if rows:
            pickle.dump(rows, self._waiting)
            self._batches += 1

    def _read_back(self) -> Iterator[list[Mapping[str, Any]]]:
        self._waiting.seek(0)
        return (pickle.load(self._waiting) for _ in range(self._batches))


def _array(rows: Sequence[Mapping[str, Any]], name: str, kind: Any) -> Any:
    values = [row.get(name) for row in rows]
    if kind is None:
        return pa.array([v if v is None else encoded(as_text(v)) for v in values], pa.string())
    if pa.types.is_temporal(kind) and any(isinstance(value, str) for value in values):
        texts = [v if v is None else as_text(v) for v in values]
        if pa.types.is_time(kind):  # Arrow reads no time of day without a date.
            dated = pa.array([text and f"1970-01-01T{text}" for text in texts])
            return dated.cast(pa.timestamp("ns")).cast(kind)
        return pa.array(texts).cast(kind)
    if _takes_truth_for_number(values, kind):
        raise TypeError(name)
    return pa.array(values, kind)


def _takes_truth_for_number(values: list[Any], kind: Any) -> bool:
    if pa.types.is_list(kind):
        items = [item for value in values for item in value or ()]
        return _takes_truth_for_number(items, kind.value_type)
    if pa.types.is_struct(kind):
        return any(
            _takes_truth_for_number([value.get(one.name) for value in values if value], one.type)
            for one in kind
        )
    return pa.types.is_floating(kind) and bool in set(map(type, values))


def _storable(kind: Any) -> bool:
    """Parquet has no form for an object with no fields."""
    if kind is None or not pa.types.is_nested(kind):
        return True
    return kind.num_fields > 0 and all(
        _storable(kind.field(n).type) for n in range(kind.num_fields)
    )
