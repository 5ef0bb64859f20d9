"""Encodes the header of a GGUF file. `modelfile.header` has the layout."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ...errors import InputError
from ...ggml.types import TensorType
from ...modelfile.header import ARRAY, SCALARS, STRING

U16, U32, I32 = 2, 4, 5
ALIGNMENT = "general.alignment"
_U8, _F32, _BOOL, _U64, _I64, _F64 = 0, 6, 7, 10, 11, 12
_PLAIN_TYPES = {bool: _BOOL, int: I32, float: _F32, str: STRING, np.uint64: _U64}
_ALLOWED: dict[int, list[type]] = {STRING: [str], _BOOL: [bool]}
_ALLOWED |= {_F32: [float, int], _F64: [float, int]}


class Encoded(bytes):
    """A metadata value in its GGUF encoding, with the number of its type."""

    @property
    def kind(self) -> int:
        return int.from_bytes(self[:4], "little")


def encode(key: str, value: Any, kind: int | None = None) -> Encoded:
    """By default a lone int is uint32 if it fits, one in a list int32, and a float float32."""
    if isinstance(value, Encoded):
        return value
    try:
        if isinstance(value, bytes):
            return Encoded(struct.pack("<IIQ", ARRAY, _U8, len(value)) + value)
        if isinstance(value, list | tuple):
            kind = (_PLAIN_TYPES[type(value[0])] if value else STRING) if kind is None else kind
            return Encoded(struct.pack("<IIQ", ARRAY, kind, len(value)) + _pack(kind, value))
        if kind is None:
            kind = _integer_type(value) if type(value) is int else _PLAIN_TYPES[type(value)]
        return Encoded(struct.pack("<I", kind) + _pack(kind, [value]))
    except (struct.error, OverflowError, KeyError, AttributeError, UnicodeError):
        raise InputError(
            f"{key} cannot hold {value!r:.60}. Give a text, a number that fits the key's type, "
            "true or false, or a list of one of those."
        ) from None


def encode_like(key: str, value: Any, old: Encoded) -> Encoded:
    """In the type of the value that it replaces, because llama.cpp refuses any other."""
    is_list = isinstance(value, list | tuple)
    kind = Encoded(old[4:8]).kind if old.kind == ARRAY else old.kind
    allowed = _ALLOWED.get(kind, [int])
    if is_list != (old.kind == ARRAY) or any(
        type(one) not in allowed for one in (value if is_list else [value])
    ):
        expected = ("a list of " if old.kind == ARRAY else "") + allowed[0].__name__
        raise InputError(f"{key} cannot be set to {value!r:.60}: its type is {expected}.")
    return encode(key, value, kind)


def alignment_of(metadata: Mapping[str, Encoded]) -> int:
    return int.from_bytes(metadata[ALIGNMENT][4:], "little") if ALIGNMENT in metadata else 32


def encode_header(
    metadata: Mapping[str, Encoded], tensors: Iterable[tuple[str, tuple[int, ...], TensorType]]
) -> bytes:
    """With the padding that follows it."""
    alignment, offset, listed = alignment_of(metadata), 0, []
    for name, shape, kind in tensors:
        place = struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind.id, offset)
        listed.append(_pack(STRING, [name]) + place)
        offset += padded(kind.nbytes(shape), alignment)
    keys = [_pack(STRING, [key]) + value for key, value in metadata.items()]
    header = b"".join([b"GGUF", struct.pack("<IQQ", 3, len(listed), len(keys)), *keys, *listed])
    return header.ljust(padded(len(header), alignment), b"\0")


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment


def _integer_type(value: int) -> int:
    if value < 0:
        return I32 if value >= np.iinfo(np.int32).min else _I64
    return U32 if value <= np.iinfo(np.uint32).max else _U64


def _pack(kind: int, values: Any) -> bytes:
    if kind != STRING:
        return struct.pack(f"<{len(values)}{SCALARS[kind].format[1:]}", *values)
    texts = (text.encode(errors="surrogateescape") for text in values)
    return b"".join(len(text).to_bytes(8, "little") + text for text in texts)
