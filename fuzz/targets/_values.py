"""JSON that is always well formed: an input's bytes are edits to a sound value."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

_VALUES: list[Any] = [None, True, False, 0, 1, 2, -1, 1.5, 10**30, 1e308, "", "a", "\ud800", [], {}]


def edited(sound: Any, data: bytes, keys: Sequence[str], values: Sequence[Any]) -> Any:
    """Three bytes are an edit: which list or object, which key, and which value."""
    root, choices = copy.deepcopy(sound), [*_VALUES, *values]
    for place, key, choice in zip(data[::3], data[1::3], data[2::3], strict=False):
        nested = list(_nested(root))
        target, value = nested[place % len(nested)], copy.deepcopy(choices[choice % len(choices)])
        if isinstance(target, list):
            at = key // 2 % (len(target) + 1)
            target[at : at + key % 2] = [value]
        elif choice < 240:
            target[keys[key % len(keys)]] = value
        elif target:
            del target[list(target)[key % len(target)]]
    return root


def _nested(value: Any) -> Iterator[Any]:
    if isinstance(value, list | dict):
        yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from _nested(item)
