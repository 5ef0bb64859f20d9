"""Values that stand between markers with no quotes, so that only a schema tells their type."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..messages import as_json
from ..scanner import Scanner
from ..schemas import ToolSchema
from ..ways import Way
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


def reconciled(parents: Sequence[Way], schema: ToolSchema) -> Sequence[Way]:
    """Objects or arrays as alternatives that agree on whether a member's text is a string.

    A member is read before it is known which of them holds. So one that some take for a string and
    others for another type gets the same schema in all.
    """
    if len(parents) < 2:
        return parents
    shared: dict[Any, Any] = {}
    for key in dict.fromkeys([*(key for way in parents for key in way.members), -1]):
        given = [way.member(key) for way in parents if key in way.members or schema.is_open(way)]
        if any(one != given[0] for one in given):
            kinds = {way.kind for way in schema.ways({"anyOf": given})}
            if "string" in kinds and len(kinds) > 1:
                schema.loosen("alternatives that disagree on whether a value is a string")
                shared[key] = {"anyOf": given}
    return [
        replace(
            way,
            members={**way.members}
            | {k: v for k, v in shared.items() if k != -1 and way.member(k) is not False},
            others=shared.get(-1, way.others) if way.others else way.others,
        )
        for way in parents
    ]


def _readings(text: str) -> Iterator[str]:
    yield text
    scan = Scanner(has_content=False)
    scan.text, scan.final = text + " ", True
    next(parse_python(scan), None)
    if not scan.text.strip():
        yield "".join(event[1] for event in scan.events)
