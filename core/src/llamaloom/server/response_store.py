"""The Responses API's stored responses. They stay in memory, and each API key has its own."""

import threading
from collections import OrderedDict
from dataclasses import dataclass

_OVERHEAD = 512  # The bytes that Python spends on keeping a response or an item.


@dataclass(frozen=True)
class StoredResponse:
    """A response as JSON, with all that led to it, so that it depends on no earlier one."""

    response: bytes
    input: bytes
    """The items of the whole conversation before it."""
    output: dict[str, bytes]
    """Its items, by their ids."""

    @property
    def size(self) -> int:
        parts = self.response, self.input, *self.output.values()
        return sum(len(part) + _OVERHEAD for part in parts)


class ResponseStore:
    """One API key's responses, within `capacity` bytes. The least recently used is evicted."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._size = capacity, 0
        self._responses = OrderedDict[str, StoredResponse]()
        self._owners: dict[str, str] = {}  # The response of each output item.
        self._lock = threading.RLock()

    def put(self, name: str, stored: StoredResponse) -> bool:
        """Store a response, unless it is larger than the whole store."""
        if stored.size > self.capacity:
            return False
        with self._lock:
            while self._size + stored.size > self.capacity:
                self.delete(next(iter(self._responses)))
            self._responses[name] = stored
            self._owners |= dict.fromkeys(stored.output, name)
            self._size += stored.size
        return True

    def get(self, name: str) -> StoredResponse | None:
        with self._lock:
            if stored := self._responses.get(name):
                self._responses.move_to_end(name)
            return stored

    def item(self, name: str) -> bytes | None:
        with self._lock:
            stored = self.get(self._owners.get(name, ""))
            return stored.output[name] if stored else None

    def delete(self, name: str) -> bool:
        with self._lock:
            if stored := self._responses.pop(name, None):
                self._size -= stored.size
                for item in stored.output:
                    del self._owners[item]
            return stored is not None
