"""llama-server's slots, as a view of an engine that has none.

The engine shares all its pages among all requests. A slot only remembers what last ran under its
number, so that this can be watched, saved and erased. Each API key has slots of its own.
"""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..engine.generation import Generation
from ..errors import InputError

_tasks = itertools.count()


@dataclass(frozen=True)
class Slot:
    task: int = -1
    tokens: list[int] = field(default_factory=list)
    """The job's own list, which grows while it runs."""
    prompt_length: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    job: Callable[[], Generation | None] = lambda: None
    scales: tuple[float, ...] | None = None

    @property
    def busy(self) -> bool:
        return hasattr(self.job(), "call")


class Slots:
    """The engine's thread and the event loop share it, so a slot is replaced and never changed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._tables: dict[str, list[Slot]] = {}

    def of(self, caller: str) -> list[Slot]:
        return self._tables.setdefault(caller, [Slot()] * self.count)

    def check(self, number: int) -> int:
        if not 0 <= number < self.count:
            raise InputError(f"There is no slot {number}. Use 0 to {self.count - 1}.")
        return number

    def take(self, caller: str, job: Generation, wanted: int, settings: dict[str, Any]) -> int:
        """Unless one is `wanted`, the idle slot whose text the job goes on with, or the stalest."""
        table = self.of(caller)

        def unfitness(number: int) -> tuple[bool, bool, int]:
            slot = table[number]
            half = slot.prompt_length // 2
            alike = half > 0 and slot.tokens[:half] == job.tokens[:half]
            return slot.busy, not alike, slot.task

        number = min(range(self.count), key=unfitness) if wanted < 0 else wanted
        table[number] = Slot(
            next(_tasks), job.tokens, len(job.tokens), settings, weakref.ref(job), job.scales
        )
        return number

    def fill(self, caller: str, number: int, tokens: list[int]) -> None:
        self.of(caller)[number] = Slot(next(_tasks), tokens, len(tokens)) if tokens else Slot()
