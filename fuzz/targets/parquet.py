"""A pipeline's input as Parquet, through to each kind of output."""

import datetime
import decimal
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ._jobs import OUTPUTS, run_job


def seeds(folder: Path) -> Iterator[bytes]:
    columns = [
        pa.array(["a", None]).dictionary_encode(),
        pa.array([[1.5], []], pa.list_(pa.float32())),
        pa.array([{"a": b"\xff", "b": decimal.Decimal("1.10")}, None]),
        pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.uint64())),
        pa.array([1, 2**62], pa.timestamp("ns", "Europe/Paris")),
        pa.array([[1], [2**62]], pa.list_(pa.timestamp("us"))),
        pa.array([1, 2], pa.time64("ns")),
        pa.array([1, 2**62], pa.duration("ns")),
        pa.array([datetime.date.max, None]),
    ]
    for column in columns:
        for stored in True, False:
            table, file = pa.table({"text": ["a", "out"], "value": column}), io.BytesIO()
            pq.write_table(table, file, compression="none", store_schema=stored)
            yield file.getvalue()


def run(data: bytes, folder: Path) -> None:
    (path := folder / "in.parquet").write_bytes(data)
    run_job(path, f"out.{OUTPUTS[zlib.crc32(data) % len(OUTPUTS)]}", restart=True)
