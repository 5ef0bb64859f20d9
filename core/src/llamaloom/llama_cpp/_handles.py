"""The numbers that stand for the C API's pointers, which native code may hand back."""

import itertools
import weakref
from dataclasses import dataclass

from ..compat.context import Context
from ..engine.model import LoadedModel
from ..engine.requests.base import Floats
from ..errors import InputError


@dataclass(eq=False)
class Pointee:
    """What a `Llama`'s model, vocabulary, context and memory pointers all lead to."""

    model: LoadedModel
    context: Context
    logits: Floats | None = None
    """Those of the last `llama_decode`."""

    def __post_init__(self) -> None:
        self.handle = next(_numbers)  # Never used again, so a stale one finds no other model.
        _alive[self.handle] = self


_numbers = itertools.count(1)
_alive = weakref.WeakValueDictionary[int, Pointee]()


def dereference(handle: int) -> Pointee:
    if not isinstance(handle, int) or (pointee := _alive.get(handle)) is None:
        raise InputError(
            f"{handle!r:.40} points to no model. Pass a Llama's `model` or `ctx`, and keep that "
            "Llama for as long as they are used."
        )
    return pointee
