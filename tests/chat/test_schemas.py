"""The walk over JSON Schemas."""

import copy
import random

import pytest

from llamaloom.hookspecs.schemas import resolve, subschemas

LEAVES = [
    {"type": "integer"},
    {"type": "integer", "not": {"const": 1}},
    {"type": "string", "pattern": "^(?!a)"},
    {"type": "array", "uniqueItems": True},
    {"const": {"not": 1}},
]


def random_schema(rng, depth):
    """A schema, and the number of schemas in it."""
    if not depth:
        return copy.deepcopy(rng.choice(LEAVES)), 1
    (a, in_a), (b, in_b) = (random_schema(rng, rng.randrange(depth)) for _ in range(2))
    forms = [{"properties": {"not": a, "items": b}}, {"anyOf": [a, b]}]
    forms += [{"prefixItems": [a], "items": b}, {"additionalProperties": a, "$defs": {"x": b}}]
    return rng.choice(forms), 1 + in_a + in_b


@pytest.mark.parametrize("seed", range(20))
def test_every_subschema_is_found_once_and_its_pointer_leads_to_it(seed):
    schema, count = random_schema(random.Random(seed), 4)
    found = dict(subschemas(schema))
    assert len(found) == count
    assert all(resolve(pointer, schema) is part for pointer, part in found.items())


def test_references_are_unescaped_and_a_dangling_one_gives_none():
    root = {"$defs": {"a/b c": [False]}}
    assert resolve("#/$defs/a~1b%20c/0", root) is False
    assert resolve("#/$defs/a~1b%20c/1", root) is None and resolve("other.json", root) is None
