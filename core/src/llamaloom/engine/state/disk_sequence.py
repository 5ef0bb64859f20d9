"""Copies a running sequence's KV cache to a disk cache as it grows, and restores it from there."""

import functools
import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...errors import StateError
from ...memory import PAGE_SIZE, Prefix, pages_for
from ...plugins import Plugins
from ...runtime.attention.base import Bytes
from ...runtime.attention.paged import PagedAttentionBackend
from ...runtime.planning.plan import Plan
from ...runtime.runner import ModelRunner
from .folder import CacheFolder, warn_of
from .format import StateIdentity
from .segment import Kind, Namespace, SegmentHeader
from .segment_index import Page, Resumption, joined, paged

_MIN_TOKENS = 128
"""Fewer new tokens wait for more, unless the sequence is at a checkpoint."""
_MAX_TOKENS, _MAX_BYTES = 512, 32 << 20
"""Of one segment. It is copied between two steps, and read whole."""


@dataclass(frozen=True)
class DiskScope:
    """A request's part of a disk cache."""

    folder: CacheFolder
    identity: StateIdentity
    arithmetic: str
    encoder_arithmetic: str
    """These are `arithmetic_of` the model and of any vision encoder."""
    salt: str
    """The request's cache salt, as text."""

    def namespace(self, runner: ModelRunner, *, short_rope: bool) -> Namespace:
        plan = runner.plan.kv_cache
        return Namespace.model_validate(
            {
                "model": self.identity.model,
                "weights": self.identity.weights,
                "salt": hashlib.sha256(self.salt.encode()).hexdigest(),
                "arithmetic": self.arithmetic,
                "key_type": plan.attention.key_type.name,
                "value_type": plan.attention.value_type.name,
                "short_rope": short_rope,
                "recurrent": runner.pages.recurrent,
                "window": plan.window,
                "windowed": runner.kv_cache.windowed_parts,
            }
        )


def arithmetic_of(plan: Plan, plugins: Plugins) -> str:
    """A digest of what, beside the model and the cache types, decides the KV cache's bits."""
    weights, kv_cache = plan.weights, plan.kv_cache
    facts = (
        plugins.releases,
        plugins.versions,
        [(device.name, device.description, device.features) for device in plan.devices],
        weights.products and weights.products.name,
        sorted(
            (p.tensor.name, p.device.name if p.device else "", p.panel, bool(p.buffer_type))
            for p in weights.all_placements.values()
        ),
        len(weights.offloaded),
        [
            (
                kv_cache.devices[layer].name,
                own.kernels.name if isinstance(own, PagedAttentionBackend) else type(own).__name__,
            )
            for layer, own in kv_cache.attentions.items()
        ],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


class DiskSequence:
    """A running sequence's segments. It only copies memory, and the folder's thread writes."""

    def __init__(
        self, scope: DiskScope, runner: ModelRunner, tokens: Sequence[int], *, short_rope: bool
    ) -> None:
        self._scope, self._folder, self._runner, self._tokens = scope, scope.folder, runner, tokens
        self._namespace = namespace = scope.namespace(runner, short_rope=short_rope)
        self._prompt_length = len(tokens)
        self._pages = [Page("", ())]
        self._saved = dict.fromkeys(namespace.page_kinds, 0)  # How many tokens need no more copy.
        self._path: dict[str, None] = {}  # The segments of its full pages, in order.
        self._state_length = self._length = 0
        self._interim_state: str | None = None
        self._branch_points: list[int] = []

    def find(self, length: int) -> Resumption:
        """What the disk can restore of its first `length` tokens."""
        self._folder.refresh()
        pages = self._paged(length)
        with self._folder.lock:
            return self._folder.segments.resumption(self._namespace, pages)

    def start(self, prefix: Prefix, branch_points: Collection[int]) -> None:
        """Note the cached prefix that it starts from. A recurrent state is there only now."""
        self._state_length = self._length = prefix.length
        self._branch_points = sorted(branch_points)
        if self._namespace.recurrent:
            self.save_all(prefix, state=True)
        else:
            self._touch(prefix.length)

    def load(self, found: Resumption, first_page: int, prefix: Prefix) -> None:
        """Fill a prefix's state, and its pages from `first_page` on.

        A segment that turns out to be of no use is deleted, and `StateError` is raised.
        """
        kv_cache = self._runner.kv_cache
        for kind, hits in found.hits.items():
            own_first = self._namespace.first_page(kind, found.length)
            at = max(first_page, own_first)
            for name, offset, length in joined(hits[at - own_first :]):
                rows = [part[offset : offset + length] for part in self._folder.read_segment(name)]
                pages = prefix.pages[at : (at := at + pages_for(length))]
                try:
                    kv_cache.write_pages(pages, rows, windowed=kind == "window")
                except StateError as error:
                    raise self._rejected(name, error) from None
        if found.state:
            parts = self._folder.read_segment(found.state)
            try:
                kv_cache.write_state(prefix.state, parts)
            except StateError as error:
                raise self._rejected(found.state, error) from None

    def save(self, computed: Callable[[], Prefix], length: int, *, checkpoint: bool) -> None:
        """Queue what a step has added, as far as the writer has room. Later calls catch up.

        A reply's recurrent state is stored only at its end, since its request cannot be resumed.
        """
        namespace, prompt, before = self._namespace, self._prompt_length, self._length
        self._length = length
        since = length - self._state_length
        # A chat ends with several checkpoints a few tokens apart, and a state has many megabytes.
        covered = since < PAGE_SIZE and self._state_length > 0 and not self._interim_state
        due = not covered if checkpoint else since >= _MIN_TOKENS
        state = namespace.recurrent and due and before < length < prompt
        exact = state or before < prompt <= length
        end = length if exact else length - length % PAGE_SIZE
        least = 1 if exact else min(_MIN_TOKENS, namespace.window or _MIN_TOKENS)
        if end - min(self._saved.values()) >= least and self._folder.writer.has_room:
            prefix = computed()
            for kind in self._saved:
                self._save_pages(kind, prefix, end, once=before >= prompt)
            if state:
                self._save_state(prefix, interim=not checkpoint)

    def save_all(self, prefix: Prefix, *, state: bool) -> None:
        """Queue all that the disk lacks of a prefix, and with `state` its recurrent state."""
        if prefix.length and self._folder.writer.has_room:
            for kind in self._saved:
                self._save_pages(kind, prefix, prefix.length, once=False)
            if state and self._namespace.recurrent:
                self._save_state(prefix, interim=False)
        self._touch(prefix.length)

    def discard(self) -> None:
        """Delete the segments that have any of its pages or states."""
        self._folder.refresh()
        pages = self._paged(len(self._tokens))
        with self._folder.lock:
            names = self._folder.segments.along(self._namespace, pages)
        for name in names:
            self._folder.delete(name)

    def _save_pages(self, kind: Kind, prefix: Prefix, end: int, *, once: bool) -> None:
        """Copy the pages up to `end` that the disk lacks. With `once`, only one segment of them."""
        pages, units = self._paged(end), self._runner.plan.kv_cache.units
        page_bytes = max(1, units.window_page if kind == "window" else units.page)
        most = max(1, min(_MAX_TOKENS // PAGE_SIZE, _MAX_BYTES // page_bytes))
        at, count = self._saved[kind] // PAGE_SIZE, pages_for(end)
        while at < count:
            stop = at
            while stop < min(count, at + most) and self._lacks(kind, pages[stop], prefix, stop):
                stop += 1
            if stop > at:
                if not self._folder.writer.has_room:
                    break
                self._save_segment(kind, pages[at:stop], prefix.pages[at:stop])
                count = stop if once else count
            elif kind == "full":
                with self._folder.lock:
                    hit = self._folder.segments.nearest(self._namespace, kind, pages[at])
                if hit and hit.length == PAGE_SIZE:
                    self._path[hit.name] = None
            at = max(stop, at + 1)
        self._saved[kind] = min(end, at * PAGE_SIZE)

    def _lacks(self, kind: Kind, page: Page, prefix: Prefix, index: int) -> bool:
        """Whether a page is in the KV cache, and not on the disk."""
        if kind == "window" and (windows := self._runner.pages.windows):
            logical = prefix.pages[index]
            if logical in windows.swapped or not windows.holds([logical]):
                return False
        with self._folder.lock:
            hit = self._folder.segments.nearest(self._namespace, kind, page)
        return not hit or hit.length < len(page.tokens)

    def _save_segment(self, kind: Kind, pages: Sequence[Page], logical: Sequence[int]) -> None:
        tokens = tuple(token for page in pages for token in page.tokens)
        parts = self._runner.kv_cache.read_pages(logical, len(tokens), windowed=kind == "window")
        name = self._add(kind, Page(pages[0].parent, tokens), parts)
        if kind == "full" and len(tokens) >= PAGE_SIZE:
            self._path[name] = None

    def _save_state(self, prefix: Prefix, *, interim: bool) -> None:
        """An `interim` state only guards a prefill against a kill, and the next replaces it."""
        last, self._state_length = self._paged(prefix.length)[-1], prefix.length
        with self._folder.lock:
            known = self._folder.segments.state(self._namespace, last)
        if not known:
            parts = self._runner.kv_cache.read_state(prefix.state)
            name = self._add("state", last, parts, replaces=self._interim_state)
            self._interim_state = name if interim else None
        elif known == self._interim_state:
            self._interim_state = None

    def _add(self, kind: Kind, run: Page, parts: list[Bytes], replaces: str | None = None) -> str:
        header = SegmentHeader(
            namespace=self._namespace,
            kind=kind,
            parent=run.parent,
            tokens=run.tokens,
            sizes=tuple(part.size for part in parts),
        )
        return self._folder.add_segment(header, parts, after=list(self._path), replaces=replaces)

    def _touch(self, length: int) -> None:
        """Mark as used what it takes to resume from this length, and from each branch point."""
        folder, namespace = self._folder, self._namespace
        points = [point for point in self._branch_points if point < length]
        prefixes = [self._paged(end) for end in (*points, length)]

        def touch() -> None:
            with folder.lock:
                found = [folder.segments.resumption(namespace, pages) for pages in prefixes]
            pages = [hit.name for hit in found[-1].hits["full"]]
            folder.touch(dict.fromkeys([*pages, *(name for one in found for name in one.names)]))

        if length and folder.writer.has_room:
            folder.writer.submit(touch, length * 8)

    def _paged(self, length: int) -> list[Page]:
        """Its first tokens as pages. Each is hashed once."""
        pages, whole = self._pages, length // PAGE_SIZE
        new = self._tokens[(len(pages) - 1) * PAGE_SIZE : length]
        if len(new) > len(pages[-1].tokens):
            # An image's tokens tell images apart, and this makes them tell encoders apart too.
            new = [token ^ self._encoder_mask if token >> 127 else token for token in map(int, new)]
            pages[-1:] = paged(new, pages[-1].parent)
        parent, tokens = pages[whole]
        return [*pages[:whole], Page(parent, tokens[: length % PAGE_SIZE])]

    @functools.cached_property
    def _encoder_mask(self) -> int:
        encoder, arithmetic = self._scope.identity.encoder, self._scope.encoder_arithmetic
        return int(encoder()[:31], 16) ^ int(arithmetic[:31], 16) if encoder else 0

    def _rejected(self, name: str, error: StateError) -> StateError:
        self._folder.delete(name)
        warn_of(error)
        return error
