"""Prompt caches: saved states that outlast the pool's own prefix cache, found by their tokens."""

import abc
import contextlib
import hashlib
import os
import re
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, LlamaloomWarning, StateError
from ..memory import PAGE_SIZE, common_length
from ..runtime.pool import Memory
from .state import PARTIAL_SUFFIX, Header, State, header_of, read_header, seal, unseal

_DEFAULT_CAPACITY = 2 << 30
_FILE_NAME = re.compile(r"[0-9a-f]{32}\.state")
_ABANDONED_SECONDS = 3600


class PromptCache(abc.ABC):
    """A mapping from tokens to the state that starts most like them."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        if not isinstance(capacity_bytes, int | float) or not capacity_bytes >= 0:
            raise InputError(f"capacity_bytes is {capacity_bytes!r:.40}. Give 0 or more.")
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

    def _best(self, model: str, tokens: Sequence[int], known: int) -> State:
        """The state to start from. It is of use only if it is the model's, and beats `known`."""
        return self[tuple(tokens)]

    def _discard(self, state: State) -> None:  # noqa: B027
        """It turned out to be damaged."""


class _Entry(NamedTuple):
    header: Header
    size: int


class _Indexed(PromptCache):
    """Evicts the least recently used. Several models and threads may share one."""

    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self._lock = threading.RLock()

    @property
    def cache_size(self) -> int:
        with self._lock:
            return sum(entry.size for entry in self._entries().values())

    def __contains__(self, key: Sequence[int]) -> bool:
        with self._lock:
            return any(common_length(e.header.tokens, key) for e in self._entries().values())

    def __getitem__(self, key: Sequence[int]) -> State:
        with self._lock:
            entries = self._entries().items()
            return self._pick({n: common_length(e.header.tokens, key) for n, e in entries}, 0)

    def __setitem__(self, key: Sequence[int], value: State) -> None:
        if not isinstance(value, State):
            raise InputError(f"Expected a state from save_state, not {value!r:.40}.")
        new = header_of(value)
        if common_length(new.tokens, key) < min(len(new.tokens), len(key)):
            raise InputError("A state is found by its own tokens. Give them as the key.")
        if value.llama_state_size > self.capacity_bytes:
            return
        with self._lock:
            entries = self._entries()
            for name, (old, _) in list(entries.items()):
                if old.model == new.model and new.usable(old.tokens[: old.length]) == old.length:
                    self._delete(name)  # The new one has all that it has.
                    entries.pop(name, None)
            size = value.llama_state_size + sum(entry.size for entry in entries.values())
            for name, entry in list(entries.items()):
                if size > self.capacity_bytes:
                    self._delete(name)
                    size -= entry.size
            self._write(_name(value), value)

    def _best(self, model: str, tokens: Sequence[int], known: int) -> State:
        with self._lock:
            own = {n: e.header for n, e in self._entries().items() if e.header.model == model}
            return self._pick({name: header.usable(tokens) for name, header in own.items()}, known)

    def _discard(self, state: State) -> None:
        with self._lock:
            self._delete(Path(state._source).name)

    def _pick(self, lengths: dict[str, int], known: int) -> State:
        name = max(lengths, key=lengths.__getitem__, default=None)
        if name is None or lengths[name] <= known:
            raise KeyError("No state starts with these tokens.")
        return self._read(name)

    @abc.abstractmethod
    def _entries(self) -> dict[str, _Entry]:
        """A copy, with the least recently used first."""

    @abc.abstractmethod
    def _read(self, name: str) -> State: ...

    @abc.abstractmethod
    def _write(self, name: str, state: State) -> None: ...

    @abc.abstractmethod
    def _delete(self, name: str) -> None: ...


class RAMCache(_Indexed):
    def __init__(self, capacity_bytes: int = _DEFAULT_CAPACITY) -> None:
        super().__init__(capacity_bytes)
        self._states: OrderedDict[str, tuple[_Entry, State]] = OrderedDict()

    def _entries(self) -> dict[str, _Entry]:
        return {name: entry for name, (entry, _) in self._states.items()}

    def _read(self, name: str) -> State:
        self._states.move_to_end(name)
        return self._states[name][1]

    def _write(self, name: str, state: State) -> None:
        self._states[name] = _Entry(header_of(state), state.llama_state_size), state

    def _delete(self, name: str) -> None:
        self._states.pop(name, None)


class DiskCache(_Indexed):
    """A folder of state files, which processes may share. It touches no other file."""

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] = ".cache/llama_cache",
        capacity_bytes: int = _DEFAULT_CAPACITY,
    ) -> None:
        super().__init__(capacity_bytes)
        self._folder = Path(cache_dir).absolute()
        self._headers: dict[str, Header] = {}  # A name is made from the content.
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StateError(f"{cache_dir} cannot hold a cache: {error.strerror}.") from error
        for partial in self._folder.glob(f".llamaloom-*{PARTIAL_SUFFIX}"):
            with contextlib.suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_SECONDS:
                    partial.unlink()

    def _entries(self) -> dict[str, _Entry]:
        found = []
        for path in self._folder.glob("*.state"):
            # Another process may have just evicted it, or a later release written it.
            with contextlib.suppress(OSError, StateError):
                if _FILE_NAME.fullmatch(path.name):
                    status = path.stat()
                    entry = _Entry(self._headers.get(path.name) or _header(path), status.st_size)
                    found.append((status.st_mtime_ns, path.name, entry))
        self._headers = {name: entry.header for _, name, entry in found}
        return {name: entry for _, name, entry in sorted(found)}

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
        """A file system's own clock is too coarse to order uses."""
        os.utime(self._folder / name, ns=(time.time_ns(),) * 2)


def recall_from(
    cache: PromptCache, model: str, tokens: list[int], known: int
) -> tuple[Memory, int] | None:
    """See `Job.recall`. A fault of the cache only costs time."""
    known += PAGE_SIZE if known else 0  # A few tokens run sooner than a state is read.
    if known >= len(tokens):
        return None
    state = None
    try:
        header, memory = unseal(state := cache._best(model, tokens, known), model)
    except KeyError:
        return None
    except (StateError, OSError) as error:
        _warn(error)
        with contextlib.suppress(OSError):
            if isinstance(state, State):
                cache._discard(state)
        return None
    return (memory, length) if (length := header.usable(tokens)) > known else None


def store_in(cache: PromptCache, model: str, tokens: list[int], memory: Memory) -> None:
    tokens = tokens[: memory.length]
    try:
        cache[tuple(tokens)] = seal(model, tokens, memory)
    except (StateError, OSError) as error:
        _warn(error)


def _header(path: Path) -> Header:
    with path.open("rb") as file:
        return read_header(file)


def _name(state: State) -> str:
    return hashlib.sha256(state.llama_state[-32:]).hexdigest()[:32] + ".state"


def _warn(error: Exception) -> None:
    warnings.warn(f"The prompt cache was passed over. {error}", LlamaloomWarning, stacklevel=2)
