"""The file format of a disk cache's segments. docs/state.md describes it."""

import hashlib
import itertools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ...errors import StateError
from ...memory import PAGE_SIZE
from ...runtime.attention.base import Bytes
from .format import NewerFormatError, TypeName

VERSION = 1
_MAGIC = b"LLOOMSEG"
_START = struct.Struct("<8sII")  # The magic, the version and the size of the header.
_CHECKSUM_BYTES = 32
_MAX_HEADER_BYTES = 1 << 20

Kind = Literal["full", "window", "state"]
"""Pages of full attention layers, pages of sliding window layers, or a recurrent state."""


class Namespace(BaseModel):
    """All that must be equal for two requests to share segments."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    model: str
    weights: str
    """These two are a `StateIdentity`'s."""
    salt: str
    """A digest of the request's cache salt."""
    arithmetic: str
    """A digest of the release, the devices and the kernels."""
    key_type: TypeName
    value_type: TypeName
    short_rope: bool
    recurrent: bool
    window: NonNegativeInt
    """The largest sliding window, or 0."""
    windowed: tuple[bool, ...]
    """Whether each attention part of a `KVSnapshot` is a sliding window layer's."""

    @property
    def page_kinds(self) -> tuple[Kind, ...]:
        return ("full", "window") if self.window else ("full",)

    def first_page(self, kind: Kind, length: int) -> int:
        """The first page of this kind that is needed to go on from `length` tokens."""
        return max(0, length - self.window + 1) // PAGE_SIZE if kind == "window" else 0


class SegmentHeader(BaseModel):
    """The JSON header of a segment: consecutive pages, or one recurrent state."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    namespace: Namespace
    kind: Kind
    parent: str
    """The hash of the whole pages before its tokens."""
    tokens: tuple[NonNegativeInt, ...]
    """A recurrent state has those that follow the last whole page."""
    sizes: tuple[NonNegativeInt, ...] = Field(max_length=1 << 16)


def pack_header(header: SegmentHeader) -> bytes:
    text = header.model_dump_json().encode()
    return _START.pack(_MAGIC, VERSION, len(text)) + text


def file_size(header: SegmentHeader) -> int:
    return len(pack_header(header)) + sum(header.sizes) + _CHECKSUM_BYTES


def write_segment(file: BinaryIO, header: SegmentHeader, parts: Sequence[Bytes]) -> None:
    checksum = hashlib.sha256()
    for piece in memoryview(pack_header(header)), *(part.data for part in parts):
        checksum.update(piece)
        file.write(piece)
    file.write(checksum.digest())


def read_segment_header(path: Path) -> SegmentHeader:
    with path.open("rb") as file:
        start = file.read(_START.size)
        if len(start) < _START.size or not start.startswith(_MAGIC):
            raise _damaged(path, "it does not start as a segment does")
        _, version, size = _START.unpack(start)
        if version > VERSION:
            raise NewerFormatError(f"{path} has the format version {version}.")
        try:
            header = SegmentHeader.model_validate_json(file.read(min(size, _MAX_HEADER_BYTES)))
        except ValidationError:
            raise _damaged(path, "its header cannot be read") from None
    if path.stat().st_size != file_size(header):
        raise _damaged(path, "its sizes do not add up")
    if header.kind != "state":
        count = header.namespace.windowed.count(header.kind == "window")
        rows = len(header.tokens)
        if not rows or len(header.sizes) != count or any(size % rows for size in header.sizes):
            raise _damaged(path, "it does not have a row for each token and layer")
    return header


def read_segment(path: Path, header: SegmentHeader) -> list[Bytes]:
    """The parts of a segment, after checking all of it."""
    start = pack_header(header)
    with path.open("rb") as file:
        data = memoryview(file.read(file_size(header) + 1))
    body, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(data) != file_size(header) or body[: len(start)] != start:
        raise _damaged(path, "it has changed")
    if hashlib.sha256(body).digest() != checksum:
        raise _damaged(path, "its checksum is wrong")
    bounds = itertools.pairwise(itertools.accumulate(header.sizes, initial=len(start)))
    return [np.frombuffer(body[first:end], np.uint8) for first, end in bounds]


def _damaged(path: Path, cause: str) -> StateError:
    return StateError(f"{path} is damaged: {cause}.")
