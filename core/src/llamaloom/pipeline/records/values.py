"""Records, and their values as JSON. What was typed is written back as it was."""

import base64
import datetime
import decimal
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...hookspecs.cells import Notations

MAX_DEPTH = 64
LONGEST_LINE = 16 << 20
ENCODING_REMEDY = "Name its --encoding, such as cp1252 or cp1250, or save it as UTF-8."
Tell = Callable[[str], None]
_dumps = json.JSONEncoder(ensure_ascii=False).encode


class Row(NamedTuple):
    """One input record with its line number, or the fault that kept it from being read."""

    line: int
    """Where it starts in the input. The first is 1."""
    values: dict[str, Any]
    fault: str | None = None
    """Why it could not be read. Its values then hold what was there."""
    notations: Notations = Notations()
    """How the input's columns are written."""
    place: str = ""
    """Its file and line, for messages."""
    folder: str = ""
    """Where the images that it names are."""

    def as_bytes(self) -> bytes:
        """The bytes for checksums. Changing them would orphan journals."""
        return encoded(as_json([self.line, self.values]))


class Number(float):
    """A float that keeps its spelling, such as 1.10 or 1e400."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __repr__(self) -> str:
        return self.text


def from_json(text: str) -> Any:
    """Parse JSON, and raise ValueError if it is invalid."""
    try:
        value = _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return shallow(value, text)


def shallow(value: Any, text: str) -> Any:
    """The value that this JSON gave. It raises ValueError if that is too deep to be written."""
    level = [value] if text.count("[") + text.count("{") > MAX_DEPTH else []
    for _ in range(MAX_DEPTH):
        nested = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [item for items in nested for item in items]):
            return value
    raise ValueError("it is nested too deeply")


def as_json(value: Any) -> str:
    if isinstance(value, str):
        return _dumps(value)
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_dumps(str(k))}: {as_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {float} and math.isfinite(sum(value)):
            return _dumps(value)  # The same, but quick for a vector.
        return "[" + ", ".join(map(as_json, value)) + "]"
    if isinstance(value, Number | decimal.Decimal):
        return str(value)
    if isinstance(value, float) and not math.isfinite(value):
        return "null"
    return _dumps(value if isinstance(value, int | float | None) else as_text(value))


def as_text(value: Any) -> str:
    """A value as the text of a cell or a line."""
    if isinstance(value, dict | list | tuple | bool):
        return as_json(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def encoded(text: str) -> bytes:
    """Half of a surrogate pair stays the escape that it was in JSON."""
    return text.encode(errors="backslashreplace")


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _float(text: str) -> float:
    return number if repr(number := float(text)) == text else Number(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        twice = repeated(key for key, _ in pairs)
        raise ValueError(f"it has the key {twice!r:.40} twice")
    return made


_DECODER = json.JSONDecoder(parse_float=_float, object_pairs_hook=_object)
