"""Values that stand between markers with no quotes, so that only a schema tells their type."""

import json
from collections.abc import Iterator, Sequence

from ..messages import as_json
from ..scanner import Scanner
from ..schemas import ToolSchema, Way
from .keywords import parse_python


def typed_json(text: str, ways: Sequence[Way], schema: ToolSchema) -> str:
    """JSON for such a text. It is a string only if it spells no other value that would do."""
    texts = [way for way in ways if way.kind == "string"]
    for spelled in _readings(text.strip()):
        try:
            value = json.loads(spelled, parse_constant=int)
            if not any(way.holds(text) for way in texts):
                return spelled
            unsure = not (schema.strict and Way("string") in texts)
            if not isinstance(value, str) and schema.fits(value, ways, unsure=unsure):
                return spelled
        except (ValueError, RecursionError):
            continue
    return as_json(text)


def _readings(text: str) -> Iterator[str]:
    yield text
    scan = Scanner(has_content=False)
    scan.text, scan.final = text + " ", True
    next(parse_python(scan), None)
    if not scan.text.strip():
        yield "".join(event[1] for event in scan.events)
