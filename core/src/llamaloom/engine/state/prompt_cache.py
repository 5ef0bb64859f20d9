"""Prompt caches: saved states that outlast the prefix cache, found by their tokens."""

import abc
import contextlib
import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ...errors import InputError, StateError
from ...memory import PAGE_SIZE, common_length
from ...runtime.kv_cache import KVSnapshot
from .folder import warn_of
from .format import State, StateIdentity, header_of, pack_state, unpack_state
from .index import PromptCacheIndex

DEFAULT_CAPACITY = 2 << 30


class PromptCache(abc.ABC):
    """A mapping from tokens to the state that starts most like them."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY) -> None:
        if not isinstance(capacity_bytes, int | float) or not capacity_bytes >= 0:
            raise InputError(f"capacity_bytes is {capacity_bytes!r:.40}. Give a number of bytes.")
        self.capacity_bytes = capacity_bytes

    @property
    @abc.abstractmethod
    def cache_size(self) -> int:
        """In bytes."""

    @abc.abstractmethod
    def __getitem__(self, key: Sequence[int]) -> State:
        """Raises KeyError if no state starts like it."""

    @abc.abstractmethod
    def __contains__(self, key: Sequence[int]) -> bool: ...

    @abc.abstractmethod
    def __setitem__(self, key: Sequence[int], value: State) -> None: ...

    def _best(
        self, model: StateIdentity, tokens: Sequence[int], cached: int, short_rope: bool
    ) -> State:
        """The state to start from, used only if it is the model's and has over `cached` tokens."""
        return self[tuple(tokens)]

    def _discard(self, state: State) -> None:  # noqa: B027
        """Remove a state that turned out to be damaged."""


class IndexedCache(PromptCache):
    """A prompt cache with an index of whole states, which several models and threads may share."""

    def __contains__(self, key: Sequence[int]) -> bool:
        with self._current() as index:
            return any(common_length(header.tokens, key) for _, header in index.near(key))

    def __getitem__(self, key: Sequence[int]) -> State:
        with self._current() as index:
            return self._pick({n: common_length(h.tokens, key) for n, h in index.near(key)}, 0)

    def __setitem__(self, key: Sequence[int], value: State) -> None:
        if not isinstance(value, State):
            raise InputError(f"Expected a state from save_state, not {value!r:.40}.")
        new, size = header_of(value), value.llama_state_size
        if common_length(new.tokens, key) < min(len(new.tokens), len(key)):
            raise InputError("A state is found by its own tokens. Give them as the key.")
        if size > self.capacity_bytes:
            return
        with self._current() as index:
            for name, old in dict(index.near(new.tokens, new)).items():
                covered = new.usable(old.tokens[: old.length]) == old.length
                if covered and old.tokens == new.tokens[: len(old.tokens)]:
                    self._remove(name)
            self._write(_name(value), value)

    def _best(
        self, model: StateIdentity, tokens: Sequence[int], cached: int, short_rope: bool
    ) -> State:
        with self._current() as index:
            near = ((n, h) for n, h in index.near(tokens, model) if h.short_rope == short_rope)
            return self._pick({n: h.usable(tokens) for n, h in near if model.matches(h)}, cached)

    def _discard(self, state: State) -> None:
        with self._current() as index:
            for name in {Path(state._source).name, _name(state)} & index.entries.keys():
                self._remove(name)

    def _pick(self, lengths: dict[str, int], cached: int) -> State:
        name = max(lengths, key=lengths.__getitem__, default=None)
        if name is None or lengths[name] <= cached:
            raise KeyError("No state starts with these tokens.")
        return self._read(name)

    @abc.abstractmethod
    def _current(self) -> AbstractContextManager[PromptCacheIndex]:
        """The index, locked and up to date."""

    @abc.abstractmethod
    def _read(self, name: str) -> State: ...

    @abc.abstractmethod
    def _write(self, name: str, state: State) -> None:
        """Add a state, and evict the least recently used for it."""

    @abc.abstractmethod
    def _remove(self, name: str) -> None: ...


class RAMCache(IndexedCache):
    """A prompt cache in the process's memory."""

    def __init__(self, capacity_bytes: int = DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self._lock, self._index = threading.RLock(), PromptCacheIndex()
        self._states: dict[str, State] = {}

    @property
    def cache_size(self) -> int:
        return self._index.size

    @contextlib.contextmanager
    def _current(self) -> Iterator[PromptCacheIndex]:
        with self._lock:
            yield self._index

    def _read(self, name: str) -> State:
        self._index.entries.move_to_end(name)
        return self._states[name]

    def _write(self, name: str, state: State) -> None:
        while self._index.size + state.llama_state_size > self.capacity_bytes:
            self._remove(next(iter(self._index.entries)))
        self._states[name] = state
        self._index.add(name, header_of(state), state.llama_state_size)

    def _remove(self, name: str) -> None:
        del self._states[name]
        self._index.remove(name)


def load_from(
    cache: PromptCache, model: StateIdentity, tokens: list[int], cached: int, *, short_rope: bool
) -> tuple[KVSnapshot, int] | None:
    """See `Request.load_snapshot`. A fault of the cache only costs time."""
    cached += PAGE_SIZE if cached else 0  # A few tokens run sooner than a state is read.
    if cached >= len(tokens):
        return None
    state = None
    try:
        header, snapshot = unpack_state(
            state := cache._best(model, tokens, cached, short_rope), model
        )
    except KeyError:
        return None
    except (StateError, OSError) as error:
        warn_of(error)
        with contextlib.suppress(OSError):
            if isinstance(state, State):
                cache._discard(state)
        return None
    if snapshot is None or header.short_rope != short_rope:
        return None
    return (snapshot, length) if (length := header.usable(tokens)) > cached else None


def store_in(
    cache: PromptCache, model: StateIdentity, tokens: list[int], snapshot: KVSnapshot
) -> None:
    if model.takes_short_rope(snapshot.length) != model.takes_short_rope(len(tokens)):
        return  # Its length would imply the short LongRoPE factors, but it has the long ones.
    tokens = tokens[: snapshot.length]
    try:
        cache[tuple(tokens)] = pack_state(model, tokens, snapshot)
    except (StateError, OSError) as error:
        warn_of(error)


def _name(state: State) -> str:
    return hashlib.sha256(state.llama_state[-32:]).hexdigest()[:32] + ".state"
