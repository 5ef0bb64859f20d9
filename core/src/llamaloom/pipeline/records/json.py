"""Reads JSON Lines, and JSON documents that hold an array of records."""

import json
import re
from collections.abc import Collection, Iterator

from ...errors import InputError
from ...hookspecs.templates import find_field
from .values import Row, Tell, as_json, from_json

_SPACE = re.compile(r"[ \t\n]*")
_SCANNER = json.JSONDecoder()


def read_json_lines(lines: Iterator[str], name: str) -> Iterator[Row]:
    first = True
    for number, line in enumerate(lines, 1):
        if not (text := line.strip()):
            continue
        if first and (text.startswith("[") or text == "{"):
            raise InputError(
                f"{name} is one JSON document, and JSONL has an object on each line. Give "
                "--input-format json."
            )
        first = False
        yield _row(number, text, "line")


def read_json(text: str, wanted: Collection[str], name: str, tell: Tell) -> Iterator[Row]:
    """The items of an array, numbered from 1. One that is a string is the field `text`."""
    try:
        items = _items(text) if text.lstrip()[:1] in "[" else _unwrapped(text, wanted, name, tell)
        for number, item in enumerate(items, 1):
            yield _row(number, f'{{"text": {item}}}' if item.startswith('"') else item, "item")
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name}, {where}: It is no JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{name} cannot be read as JSON: {cause}.") from None


def _row(number: int, text: str, unit: str) -> Row:
    try:
        value = from_json(text)
        fault = None if isinstance(value, dict) else "It is no JSON object."
    except ValueError as error:
        column = f" at column {error.colno}" if hasattr(error, "colno") else ""
        fault = f"It is no JSON: {getattr(error, 'msg', error)}{column}."
    return Row(number, {unit: text}, fault) if fault else Row(number, value)


def _items(text: str) -> Iterator[str]:
    """The text of each item of an array, so that only one is parsed at a time."""

    def after_space(start: int) -> int:
        space = _SPACE.match(text, start)
        return space.end() if space else start

    if (at := after_space(0)) == len(text):
        return
    at = after_space(at + 1)
    while not text.startswith("]", at):
        _, end = _SCANNER.raw_decode(text, at)
        yield text[at:end]
        if text.startswith(",", at := after_space(end)):
            at = after_space(at + 1)
        elif not text.startswith("]", at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    if (at := after_space(at + 1)) < len(text):
        raise json.JSONDecodeError("More follows the array", text, at)


def _unwrapped(text: str, wanted: Collection[str], name: str, tell: Tell) -> Iterator[str]:
    """An object is one record, unless it only wraps them, as `{"data": [...]}` does."""
    document = from_json(text)
    records = [document]
    if isinstance(document, dict) and not any(find_field(one, document) for one in wanted):
        arrays = [k for k, v in document.items() if type(v) is list and v and type(v[0]) is dict]
        if len(arrays) > 1:
            raise InputError(
                f"The records of {name} may be {arrays[0]!r:.40} or {arrays[1]!r:.40}. Take one "
                "out, as with: jq .KEY"
            )
        if arrays:
            tell(f"the records of {name} are those in {arrays[0]!r:.40}")
            records = document[arrays[0]]
    return map(as_json, records)
