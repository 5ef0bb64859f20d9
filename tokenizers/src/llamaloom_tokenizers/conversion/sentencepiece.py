"""Reads tokenizer.model, a protocol buffer of which we need these fields:

1 piece (repeated): 1 text, 2 score, 3 kind (numbered as TokenKind)
2 trainer:          3 algorithm, 24 a space ends a word
3 normalizer:       1 name, 2 character map, 3 add a space in front, 4 remove extra spaces
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llamaloom.hookspecs import TokenKind

from .table import TokenTable, unsupported

_ALGORITHMS = {1: "unigram", 2: "BPE", 3: "word", 4: "character"}
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def from_sentencepiece(data: bytes, table: TokenTable, path: Path) -> dict[str, Any]:
    fields = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in fields if number == 1]
    if not pieces or 2 not in dict(fields):
        raise ValueError("it is not a whole SentencePiece model")
    trainer, normalizer = (dict(_fields(dict(fields).get(number, b""))) for number in (2, 3))

    algorithm = _ALGORITHMS.get(trainer.get(3, 1), "unknown")
    if algorithm not in ("BPE", "unigram"):
        raise unsupported(path, f"a SentencePiece model of the {algorithm} kind")
    if trainer.get(24):
        raise unsupported(path, "a SentencePiece model that puts spaces at the ends of words")
    keys = {"model": "llama", "pre": "default", "add_space_prefix": bool(normalizer.get(3, 1))}
    if algorithm == "unigram":
        keys |= {"model": "t5", "remove_extra_whitespaces": bool(normalizer.get(4, 1))}
        if normalizer.get(2):
            keys["precompiled_charsmap"] = normalizer[2]
    elif normalizer.get(2):
        raise unsupported(path, f"the normalizer {normalizer.get(1, b'').decode()!r}")
    elif not any(piece.get(3) == TokenKind.BYTE for piece in pieces):
        raise unsupported(path, "a SentencePiece model without byte fallback")
    for id, piece in enumerate(pieces):
        if len(score := piece.get(2, bytes(4))) != 4:
            raise ValueError(f"the score of piece {id} is not a float")
        kind = TokenKind(piece.get(3, TokenKind.NORMAL))
        table.put(id, piece.get(1, b"").decode(), kind, struct.unpack("<f", score)[0])
        if kind is TokenKind.UNKNOWN:
            keys["unknown_token_id"] = id
    return keys


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int if it is a varint, and otherwise bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, encoding = divmod(tag, 8)
        if encoding == _VARINT:
            value, position = _varint(message, position)
            yield number, value
            continue
        if encoding == _SIZED:
            size, position = _varint(message, position)
        elif encoding in _FIXED_SIZES:
            size = _FIXED_SIZES[encoding]
        else:
            raise ValueError("it is not a SentencePiece model")
        if position + size > len(message):
            raise ValueError("it is truncated, or not a SentencePiece model")
        yield number, message[position : position + size]
        position += size


def _varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is truncated, or not a SentencePiece model")
