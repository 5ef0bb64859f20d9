"""llama-server's slots, as a view of an engine that has none.

All requests share the KV cache's pages. A slot only remembers what last ran under its number, so
that this can be watched, saved and erased. Each API key has slots of its own.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..engine.multimodal.image_spans import ImageSpan
from ..engine.requests.generation import GenerationRequest
from ..engine.results import Usage
from ..errors import InputError

_tasks = itertools.count()
_UNUSED = Usage(0, 0, 0)


@dataclass(frozen=True)
class Slot:
    """The last request that ran in one slot."""

    task: int = -1
    tokens: list[int] = field(default_factory=list)
    """The request's own list, which grows while it runs."""
    usage: Usage = _UNUSED
    """As of the start, until the request ends."""
    settings: dict[str, Any] = field(default_factory=dict)
    request: Callable[[], GenerationRequest | None] = lambda: None
    scales: tuple[float, ...] | None = None
    image_spans: Sequence[ImageSpan] = ()
    """With these, saving can compute what the prefix cache has evicted."""

    @property
    def busy(self) -> bool:
        return hasattr(self.request(), "group")

    @property
    def so_far(self) -> Usage:
        return request.so_far()[0] if (request := self.request()) else self.usage


class Slots:
    """Each API key's slots. Two threads share them, so a slot is replaced and never changed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tables: dict[str, list[Slot]] = {}

    def of(self, caller: str) -> list[Slot]:
        return self._tables.setdefault(caller, [Slot()] * self.count)

    def check(self, number: int) -> None:
        if not 0 <= number < self.count:
            raise InputError(f"There is no slot {number}. Use 0 to {self.count - 1}.")

    def take(
        self, caller: str, request: GenerationRequest, wanted: int, settings: dict[str, Any]
    ) -> int:
        """Assign the `wanted` slot, else an idle one with the same prefix, else the oldest."""
        table = self.of(caller)

        def unfitness(number: int) -> tuple[bool, bool, int]:
            slot = table[number]
            half = slot.usage.prompt_tokens // 2
            alike = half > 0 and slot.tokens[:half] == request.tokens[:half]
            return slot.busy, not alike, slot.task

        number = min(range(self.count), key=unfitness) if wanted < 0 else wanted
        table[number] = Slot(
            next(_tasks),
            request.tokens,
            request.so_far()[0],
            settings,
            weakref.ref(request),
            request.scales,
            request.image_spans,
        )
        return number

    def settle(self, caller: str) -> None:
        """Copy the usage of finished requests, since a slot does not keep its request alive."""
        table = self.of(caller)
        for number, slot in enumerate(table):
            if hasattr(slot.request(), "completion") and slot.usage != (usage := slot.so_far):
                table[number] = replace(slot, usage=usage)

    def fill(self, caller: str, number: int, tokens: list[int]) -> None:
        slot = Slot(next(_tasks), tokens, Usage(len(tokens), len(tokens), 0))
        self.of(caller)[number] = slot if tokens else Slot()
