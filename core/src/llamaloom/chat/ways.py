"""One alternative of a JSON Schema, with no references or combinators left at its top."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# fmt: off
KINDS = {
    str: "string", float: "number", bool: "boolean", type(None): "null", list: "array",
    dict: "object", int: "integer",
}
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}
# fmt: on


@dataclass(frozen=True)
class Way:
    """One alternative of a schema: the values of one type that keep some rules."""

    kind: str
    values: tuple[Any, ...] | None = None
    """The only scalars that are allowed."""
    least: float = -math.inf
    most: float = math.inf
    """The inclusive bounds of a number, or of the size of any other value."""
    patterns: tuple[str, ...] = ()
    """Of a string, or of an object's free keys."""
    steps: tuple[float, ...] = ()
    """What a number is a multiple of."""
    members: Mapping[Any, Any] = field(default_factory=dict)
    """The schemas of an object's listed keys, or of an array's first items by their index."""
    others: Any = None
    """The schema of all other members. None if it is not given."""
    required: tuple[str, ...] = ()

    def member(self, key: str | int) -> Any:
        return self.members.get(key, True if self.others is None else self.others)

    def holds(self, value: Any) -> bool:
        """Whether a value has the type and keeps the bounds."""
        kind = KINDS[type(value)]
        whole = kind == "integer" or (kind == "number" and value.is_integer())
        if self.kind not in (("number", "integer") if whole else (kind,)):
            return False
        size = len(value) if kind in SIZES else value or 0
        return self.least <= size <= self.most and (self.values is None or value in self.values)


ANY_WAYS = [Way(kind) for kind in KINDS.values() if kind != "integer"]
