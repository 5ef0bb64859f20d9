"""A tool's JSON Schema as plain alternatives, from which grammars and parsers are made."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..hookspecs.schemas import ANNOTATION_FORMATS, Schema, resolve, subschemas
from .patterns import FORMATS
from .ways import ANY_WAYS, KINDS, SIZES, Way

MAX_WORK = 200_000
"""The limit on reading the schemas of a chat's tools, which references can multiply."""
_KEY_WORK = 10  # A key takes that much more of a grammar than an alternative or a constant does.
_MAX_WAYS, _MAX_DEPTH = 256, 32
# fmt: off
_BEYOND_GRAMMARS = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependentRequired", "dependentSchemas", "dependencies"),
}
_SHAPES: dict[str, Any] = {
    "type": str | list, "$ref": str, "pattern": str, "format": str,
    **dict.fromkeys(("enum", "required", "prefixItems", "allOf", "anyOf", "oneOf"), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys((
        "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength",
        "maxLength", "minItems", "maxItems", "minProperties", "maxProperties",
    ), int | float),
}
# fmt: on
_ANY_KEY = ("", ".*", "^.*$", "^(.*)$")


class ToolSchema:
    """Reads one tool's schema, within a limit on its `work`, and notes the rules that it drops."""

    def __init__(self, root: Schema, *, strict: bool = False, work: int = MAX_WORK) -> None:
        self.root, self.strict, self.work = root, strict, work
        self.path = ["#"]
        """The place that a grammar has reached."""
        self.loosened: dict[str, str] = {}
        """The rules that no grammar can enforce, each with the first place that has it."""

    def loosen(self, rule: str) -> None:
        self.loosened.setdefault(rule, "/".join(self.path))

    def ways(self, schema: Any, depth: int = 0) -> list[Way]:
        if not isinstance(schema, dict):
            if not isinstance(schema, bool | None):
                self.loosen("a malformed schema")
            return [] if schema is False else ANY_WAYS
        own = {key: value for key, value in schema.items() if self._well_formed(key, value)}
        keys = len(own.get("properties", ())) + len(own.get("prefixItems", ()))
        work = 1 + len(own.get("enum", ())) + len(own.get("required", ())) + _KEY_WORK * keys
        work += len(own.get("pattern", "")) // 4
        if depth > _MAX_DEPTH or not self._affords(work):
            self.loosen("too many alternatives")
            return ANY_WAYS
        ways = [way for kind in self._kinds(own) if (way := self._way(kind, own))]
        for options in self._conditions(own, depth + 1):
            merged, limit = None, len(options) + _MAX_WAYS
            if self._affords(len(ways) * len(options) // len(ANY_WAYS)):
                merged = list(itertools.islice(self._merged(ways, options), limit))
            work = sum(2 * len(way.members) for way in merged or ())
            if merged is not None and len(merged) < limit and self._affords(work):
                ways = merged
            else:
                self.loosen("too many alternatives")
        return [*ways, Way("null")] if own.get("nullable") is True else ways

    def is_open(self, way: Way) -> bool:
        """Whether it may have unlisted members. A strict object with keys has to say so."""
        silent = way.others is None and way.kind == "object" and bool(way.members)
        return way.others is not False and not (silent and self.strict)

    def member_ways(self, parents: Sequence[Way], key: str | int) -> list[Way]:
        """The alternatives of a member. Parents that list it count before those that do not."""
        parents = [way for way in parents if key in way.members] or parents
        return [way for parent in parents for way in self.ways(parent.member(key))] or ANY_WAYS

    def fits(self, value: Any, ways: Sequence[Way], *, unsure: bool) -> bool:
        """Whether a value satisfies an alternative. `unsure` stands in for patterns and steps."""

        def fitting(way: Way) -> bool:
            if not way.holds(value) or ((way.patterns or way.steps) and not unsure):
                return False
            if not isinstance(value, list | dict):
                return True
            members = value if isinstance(value, dict) else dict(enumerate(value))
            return all(key in members for key in way.required) and all(
                self.fits(item, self.ways(way.member(key)), unsure=unsure)
                for key, item in members.items()
            )

        return ways is ANY_WAYS or any(map(fitting, ways))

    def _affords(self, work: int) -> bool:
        if affords := work <= self.work:
            self.work -= work
        return affords

    def _well_formed(self, key: str, value: Any) -> bool:
        if value is None:
            return key == "const"
        if not isinstance(value, _SHAPES.get(key, object)) or value != value:
            self.loosen(f"a malformed {key}")
            return False
        return True

    def _kinds(self, own: Schema) -> list[str]:
        kinds = own.get("type", [])
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if any(kind not in KINDS.values() for kind in kinds):
            self.loosen("an unknown type")
            kinds = []
        return list(dict.fromkeys(kinds)) or [way.kind for way in ANY_WAYS]

    def _conditions(self, own: Schema, depth: int) -> Iterator[list[Way]]:
        """Lists of alternatives, of each of which a value must satisfy one."""
        if "const" in own:
            yield self._constants([own["const"]])
        if "enum" in own:
            yield self._constants(own["enum"])
        if "$ref" in own:
            yield self.ways(self._target(own["$ref"]), depth)
        for part in own.get("allOf", ()):
            yield self.ways(part, depth)
        for key in "anyOf", "oneOf":
            branches = [self.ways(branch, depth) for branch in own.get(key, ())]
            if key == "oneOf" and self.strict and self._overlap(branches):
                self.loosen("a oneOf whose branches may overlap. Use anyOf")
            if branches:
                yield [way for branch in branches for way in branch]
        if own.get("not") in (True, {}):
            yield []
        elif "not" in own:
            self.loosen("not")
        if "if" in own:
            self.loosen("if")

    def _target(self, reference: str) -> Any:
        if (target := resolve(reference, self.root)) is None:
            # TypeBox refers to a schema by its $id.
            target = self._by_id.get(reference)
        if target is None:
            self.loosen("a $ref that leads nowhere")
        return target

    @functools.cached_property
    def _by_id(self) -> dict[str, Schema]:
        return {str(part["$id"]): part for _, part in subschemas(self.root) if "$id" in part}

    def _constants(self, values: list[Any]) -> list[Way]:
        ways, scalars = [], dict[str, list[Any]]()
        for value in values:
            kind = KINDS[type(value)].replace("integer", "number")
            if isinstance(value, list | dict):
                items = value.items() if isinstance(value, dict) else enumerate(value)
                members = {key: {"const": item} for key, item in items}
                required = tuple(value) if isinstance(value, dict) else ()
                ways.append(
                    Way(kind, least=len(value), members=members, others=False, required=required)
                )
            elif not isinstance(value, float) or math.isfinite(value):
                scalars.setdefault(kind, []).append(value)
        return [*ways, *(Way(kind, tuple(found)) for kind, found in scalars.items())]

    def _way(self, kind: str, own: Schema) -> Way | None:
        for key in _BEYOND_GRAMMARS.get(kind, ()):
            if own.get(key) or (key in ("contains", "unevaluatedItems") and key in own):
                self.loosen(key)
        way = Way(kind)
        if size := SIZES.get(kind):
            way = Way(kind, None, own.get(f"min{size}", way.least), own.get(f"max{size}", way.most))
        if kind in ("number", "integer"):
            steps = (own["multipleOf"],) if "multipleOf" in own else ()
            way = Way(kind, None, _bound(own, "Minimum", 1), _bound(own, "Maximum", -1), (), steps)
        elif kind == "string":
            way = replace(way, patterns=self._patterns(own))
        elif kind == "array":
            first, others = own.get("prefixItems", ()), own.get("items")
            if isinstance(others, list):
                first, others = others, own.get("additionalItems")
            way = replace(way, members=dict(enumerate(first)), others=others)
        elif kind == "object":
            way = self._object(way, own)
        return way if way.least <= way.most and -math.inf < way.most else None

    def _patterns(self, own: Schema) -> tuple[str, ...]:
        patterns = [own["pattern"]] if "pattern" in own else []
        # To JSON Schema a format is an annotation, and tools differ in what they take for one.
        if self.strict and (name := own.get("format")) and name not in ANNOTATION_FORMATS:
            if name not in FORMATS:
                self.loosen(f"the format {name!r:.40}, which is none of {', '.join(FORMATS)}")
            else:
                patterns.append(f"^({FORMATS[name]})$")
        return tuple(patterns)

    def _object(self, way: Way, own: Schema) -> Way:
        members, others = own.get("properties", {}), own.get("additionalProperties")
        required = tuple(dict.fromkeys(k for k in own.get("required", ()) if isinstance(k, str)))
        patterns: tuple[str, ...] = ()
        if by_pattern := own.get("patternProperties"):
            (pattern, schema), *more = by_pattern.items()
            closed = others is False or (self.strict and others is None)
            if more or members or required or not (closed or pattern in _ANY_KEY):
                self.loosen("patternProperties")
                others = {"anyOf": [*by_pattern.values(), others]}
            else:
                patterns, others = (() if pattern in _ANY_KEY else (pattern,)), schema
        names = [one for one in self.ways(own.get("propertyNames")) if one.kind == "string"]
        if names != [Way("string")]:
            if (
                members
                or required
                or not names
                or names != [Way("string", patterns=names[0].patterns)]
            ):
                self.loosen("propertyNames")
            else:
                patterns += names[0].patterns
        # A strict object that lists keys is closed, which is all that `false` asks for.
        closed = self.strict and bool(members or "allOf" in own)
        if own.get("unevaluatedProperties", True) not in (True, {}, not closed):
            self.loosen("unevaluatedProperties")
        return replace(way, members=members, others=others, required=required, patterns=patterns)

    def _merged(self, first: Sequence[Way], second: Sequence[Way]) -> Iterator[Way]:
        """The alternatives of the values that satisfy one of each."""
        for one, other in itertools.product(first, second):
            if len(kinds := {one.kind, other.kind}) > 1 and kinds != {"integer", "number"}:
                continue
            way = Way(
                "integer" if "integer" in kinds else one.kind,
                least=max(one.least, other.least),
                most=min(one.most, other.most),
            )
            if way.least > way.most:
                continue
            if (values := other.values or one.values) is not None:
                allowed = set(one.values or values)
                if not (values := tuple(v for v in values if v in allowed and way.holds(v))):
                    continue
            keys = dict.fromkeys([*one.members, *other.members])
            if keys and (one.patterns or other.patterns):
                self.loosen("patternProperties")
            yield replace(
                way,
                values=values,
                patterns=one.patterns + other.patterns,
                steps=one.steps + other.steps,
                members={key: _both(one.member(key), other.member(key)) for key in keys},
                others=_both(one.others, other.others),
                required=tuple(dict.fromkeys(one.required + other.required)),
            )

    def _overlap(self, branches: Sequence[Sequence[Way]]) -> bool:
        return any(
            not self._affords(1)
            or any(
                all(self.ways(way.member(key)) for key in way.required)
                for way in self._merged(first, second)
            )
            for first, second in itertools.combinations(branches, 2)
        )


def _both(first: Any, second: Any) -> Any:
    if first is None or second is None:
        return second if first is None else first
    if first is True or second is True:
        return second if first is True else first
    return False if first is False or second is False else {"allOf": [first, second]}


def _bound(own: Schema, name: str, inwards: int) -> float:
    """The tighter of an inclusive and an exclusive bound. Draft 4 has `true` for the second."""
    bound: float = own.get(name.lower(), -inwards * math.inf)
    beyond = own.get(f"exclusive{name}", False)
    if beyond is False or abs(beyond := bound if beyond is True else beyond) == math.inf:
        return bound
    exact = isinstance(beyond, int) and abs(beyond) > 2**53
    beyond = beyond + inwards if exact else math.nextafter(beyond, inwards * math.inf)
    return max(bound, beyond) if inwards > 0 else min(bound, beyond)
