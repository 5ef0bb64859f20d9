"""Prompt caches: saved states that outlast the prefix cache, found by their tokens."""

import abc
import contextlib
import hashlib
import math
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import InputError, LlamaloomWarning, StateError
from ...memory import PAGE_SIZE, common_length
from ...runtime.kv_cache import KVSnapshot
from .format import (
    PARTIAL_SUFFIX,
    Header,
    NewerFormatError,
    State,
    StateIdentity,
    header_of,
    pack_state,
    read_header,
    unpack_state,
)
from .index import PromptCacheIndex

_DEFAULT_CAPACITY = 2 << 30
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.state")
_ABANDONED_SECONDS = 3600
_RESCAN_SECONDS = 5


class PromptCache(abc.ABC):
    """A mapping from tokens to the state that starts most like them."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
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


class _LRUCache(PromptCache):
    """A prompt cache with LRU eviction, which several models and threads may share."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self._lock = threading.RLock()
        self._index = PromptCacheIndex()

    @property
    def cache_size(self) -> int:
        with self._current() as index:
            return index.size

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
            while index.size + size > self.capacity_bytes:
                self._remove(next(iter(index.entries)))
            self._write(name := _name(value), value)
            index.add(name, new, size)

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
        self._index.entries.move_to_end(name)
        return self._read(name)

    def _remove(self, name: str) -> None:
        self._delete(name)
        self._index.remove(name)

    @contextlib.contextmanager
    def _current(self) -> Iterator[PromptCacheIndex]:
        with self._lock:
            yield self._index

    @abc.abstractmethod
    def _read(self, name: str) -> State: ...

    @abc.abstractmethod
    def _write(self, name: str, state: State) -> None: ...

    @abc.abstractmethod
    def _delete(self, name: str) -> None: ...


class RAMCache(_LRUCache):
    """A prompt cache in the process's memory."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self._states: dict[str, State] = {}

    def _read(self, name: str) -> State:
        return self._states[name]

    def _write(self, name: str, state: State) -> None:
        self._states[name] = state

    def _delete(self, name: str) -> None:
        del self._states[name]


class DiskCache(_LRUCache):
    """A prompt cache in a folder, which processes may share. Other files there are left alone."""

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] = ".cache/llama_cache",
        capacity_bytes: int = _DEFAULT_CAPACITY,
    ) -> None:
        super().__init__(capacity_bytes)
        self._folder = Path(cache_dir).absolute()
        self._scanned, self._changed = -math.inf, 0
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"{cache_dir} cannot hold a cache: {error.strerror}.") from error
        for partial in self._folder.glob(f".llamaloom-*{PARTIAL_SUFFIX}"):
            with contextlib.suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()

    @contextlib.contextmanager
    def _current(self) -> Iterator[PromptCacheIndex]:
        """Rescan when the folder's mtime changes, and periodically, since an mtime is coarse."""
        with self._lock:
            stale = time.monotonic() - self._scanned > _RESCAN_SECONDS
            if stale or self._changed != self._folder_mtime():
                self._scan()
            try:
                yield self._index
            finally:
                self._changed = self._folder_mtime()

    def _folder_mtime(self) -> int:
        with contextlib.suppress(OSError):
            return self._folder.stat().st_mtime_ns
        return 0

    def _scan(self) -> None:
        found, known = [], self._index.entries
        for path in self._folder.glob("*.state"):
            # Another process may have just evicted it, or a later release written it.
            with contextlib.suppress(OSError, NewerFormatError):
                if _FILE_NAME.fullmatch(path.name):
                    status = path.stat()
                    if header := known[path.name][0] if path.name in known else _header(path):
                        found.append((status.st_mtime_ns, path.name, header, status.st_size))
        self._index, self._scanned = PromptCacheIndex(), time.monotonic()
        for _, name, header, size in sorted(found):
            self._index.add(name, header, size)

    def _read(self, name: str) -> State:
        with contextlib.suppress(OSError):
            self._touch(name)
        return State.load(self._folder / name)

    def _write(self, name: str, state: State) -> None:
        state.save(self._folder / name)
        self._touch(name)

    def _delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def _touch(self, name: str) -> None:
        """Mark a file as used. The file system's own clock is too coarse for LRU order."""
        os.utime(self._folder / name, ns=(time.time_ns(),) * 2)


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
        _warn(error)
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
        _warn(error)


def _header(path: Path) -> Header | None:
    """A state file's header. A damaged file is deleted, and gives None."""
    try:
        with path.open("rb") as file:
            return read_header(file)
    except NewerFormatError:
        raise
    except StateError as error:
        _warn(error)
        path.unlink()
        return None


def _name(state: State) -> str:
    return hashlib.sha256(state.llama_state[-32:]).hexdigest()[:32] + ".state"


def _warn(error: Exception) -> None:
    warnings.warn(f"The prompt cache was passed over. {error}", LlamaloomWarning, stacklevel=2)
