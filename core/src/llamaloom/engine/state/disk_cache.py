"""`DiskCache`: a cache folder as a mapping from tokens to states."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import StateError
from ...ggml.types import TYPES_BY_NAME
from ...memory import PAGE_SIZE, common_length
from ...runtime.attention.base import Bytes
from ...runtime.kv_cache import KVSnapshot
from .folder import CacheFolder
from .format import State, StateIdentity, pack_state
from .index import PromptCacheIndex
from .prompt_cache import DEFAULT_CAPACITY, IndexedCache
from .segment import Namespace
from .segment_index import joined, paged


class DiskCache(IndexedCache):
    """A prompt cache in a folder, which processes may share. Other files there are left alone.

    An engine stores segments in it, as with `cache_dir`. A state that is assigned is stored whole.
    """

    def __init__(
        self,
        cache_dir: str | os.PathLike[str] = ".cache/llama_cache",
        capacity_bytes: int = DEFAULT_CAPACITY,
    ) -> None:
        super().__init__(capacity_bytes)
        self.folder = CacheFolder(cache_dir, capacity_bytes)

    @property
    def cache_size(self) -> int:
        self.folder.writer.flush()
        self.folder.refresh()
        return self.folder.size

    def __contains__(self, key: Sequence[int]) -> bool:
        return bool(self._nearest(key)) or super().__contains__(key)

    def __getitem__(self, key: Sequence[int]) -> State:
        while nearest := self._nearest(key):
            with self._current() as index:
                whole = [common_length(header.tokens, key) for _, header in index.near(key)]
            if max(whole, default=0) >= common_length(nearest[1], key):
                break
            with contextlib.suppress(StateError):  # The segment at fault is gone now.
                return self._assembled(*nearest)
        return super().__getitem__(key)

    def _nearest(self, key: Sequence[int]) -> tuple[Namespace, list[int]] | None:
        """The tokens that segments can restore, and that start most like the key."""
        self.folder.writer.flush()
        self.folder.refresh()
        with self.folder.lock:
            found = [(one, self._extended(one, key)) for one in self.folder.segments.namespaces]
        best = max(found, key=lambda pair: common_length(pair[1], key), default=None)
        return best if best and common_length(best[1], key) else None

    def _extended(self, namespace: Namespace, key: Sequence[int]) -> list[int]:
        """The key's stored start, and what was stored after it."""
        index = self.folder.segments
        tokens = list(key[: index.resumption(namespace, paged(key)).matched])
        page = paged(tokens)[-1]
        while tokens:
            known, following = len(page.tokens), index.following(namespace, "full", page.parent)
            longest = max(
                (own for own in following if own[:known] == page.tokens), key=len, default=()
            )
            tokens += longest[known:]
            if len(longest) < PAGE_SIZE:
                break
            page = paged(longest, page.parent)[-1]
        return tokens[: index.resumption(namespace, paged(tokens)).length]

    def _assembled(self, namespace: Namespace, tokens: list[int]) -> State:
        folder = self.folder
        with folder.lock:
            found = folder.segments.resumption(namespace, paged(tokens))
        if found.length < len(tokens):
            raise StateError("A segment has just been evicted.")
        layers: dict[bool, Iterator[tuple[Bytes, ...]]] = {}
        for kind, hits in found.hits.items():
            runs = [
                [part[offset : offset + length] for part in folder.read_segment(name)]
                for name, offset, length in joined(hits)
            ]
            layers[kind == "window"] = zip(*runs, strict=True)
        parts = []
        for windowed in namespace.windowed:
            first = namespace.first_page("window" if windowed else "full", found.length)
            rows = np.concatenate(next(layers[windowed]))
            parts.append(rows[: found.length - first * PAGE_SIZE].reshape(-1))
        parts += folder.read_segment(found.state) if found.state else []
        folder.touch(found.names)
        cut = bool(namespace.window and namespace.first_page("window", found.length))
        types = TYPES_BY_NAME[namespace.key_type], TYPES_BY_NAME[namespace.value_type]
        limit = found.length if namespace.short_rope else 0
        identity = StateIdentity(namespace.model, namespace.weights, short_rope_limit=limit)
        snapshot = KVSnapshot(found.length, namespace.recurrent or cut, *types, parts)
        return pack_state(identity, tokens, snapshot)

    @contextlib.contextmanager
    def _current(self) -> Iterator[PromptCacheIndex]:
        self.folder.refresh()
        with self.folder.lock:
            yield self.folder.states

    def _read(self, name: str) -> State:
        self.folder.touch([name])
        return State.load(self.folder.path / name)

    def _write(self, name: str, state: State) -> None:
        self.folder.add_state(name, state)

    def _remove(self, name: str) -> None:
        self.folder.delete(name)
