"""Allocates and frees requests' KV cache pages, and reuses or evicts cached prefixes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Set

from ..errors import StateError
from ..memory import BLANK_STATE, PAGE_SIZE, Prefix, PrefixCache, pages_for
from ..runtime.runner import ModelRunner
from .requests.base import Request
from .running_sequence import RunningSequence
from .state.disk_sequence import DiskScope, DiskSequence

# What one chat needs: after its opening, its last user message, its messages and its reply.
_MIN_CHECKPOINTS = 4
_MIN_STATE_TOKENS = 128


class KVCacheManager:
    """Manages the KV cache pages of running sequences, and the prefix cache."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._table = runner, runner.pages
        self._reuse = runner.plan.model.decoder_only
        self.prefix_cache = PrefixCache(runner.pages)
        self._longest = 0  # In pages.

    def find_prefix(self, request: Request) -> tuple[Prefix, int]:
        """Look a request's prompt up in the prefix cache. See `PrefixCache.find`."""
        # With a disk cache, `attach` turns to loaded states once it knows what the disk has.
        loaded = None if request.disk_scope else self._find(request, from_state=True)
        computed = self._find(request, from_state=False)
        if loaded and (loaded[0].length, loaded[1]) > (computed[0].length, computed[1]):
            request.from_state = True
            return loaded
        return computed

    def fits(self, request: Request, prefix: Prefix, running: list[RunningSequence]) -> bool:
        """Whether the KV cache holds all their tokens so far, and a page more for each."""
        whole = prefix.length // PAGE_SIZE
        held = self._held(running).union(prefix.pages[:whole])
        more = pages_for(len(request.tokens)) - whole
        for one in running:  # A launched step's pages are held already.
            ahead = pages_for(len(one.request.tokens)) - pages_for(self._table.length(one.sequence))
            more += ahead + 1
        return len(held) + more < self._table.allocator.capacity

    def attach(self, new: RunningSequence, prefix: Prefix, matched: int) -> None:
        """Start a sequence from a cached prefix, or from a longer one on disk or in a snapshot."""
        request, table = new.request, self._table
        table.adopt(new.sequence, prefix)
        new.length = prefix.length
        if self._reuse and request.disk_scope:
            matched = max(matched, self._attach_disk(new, request.disk_scope))
        if self._reuse and not request.isolated_until:
            self._attach_state(new)
        if table.checkpointed:
            key, points = request.cache_key, request.branch_points
            self.prefix_cache.resume(key, request.tokens, new.length, points)
            new.cached_until = new.length
            if table.windows:  # It may start within another checkpoint's window.
                self.cache_prefix(new, state=True)
            # The same prompt may come again, and others may part from it where this one did.
            shared = matched if matched >= new.length + PAGE_SIZE else 0
            new.state_save_positions = {request.output_positions.start, shared}
            self.plan_checkpoints(new)

    def plan_checkpoints(self, running: RunningSequence) -> None:
        """Take over the request's branch points, to which its reply may have added."""
        request = running.request
        if self._table.checkpointed:
            running.state_save_positions |= request.branch_points
            running.fallback_positions |= request.fallback_points - running.state_save_positions
            running.state_save_positions |= request.fallback_points

    def cache_prefix(self, running: RunningSequence, *, state: bool) -> None:
        """Add a sequence's pages to the prefix cache, and with `state` a checkpoint at its end.

        A sliding window is also kept at the checkpoints that the last step ran past.
        """
        request, length = running.request, running.length
        self._longest = max(self._longest, pages_for(length))
        if self._reuse and not request.rewritten:
            stops = {n for n in running.state_save_positions if running.cached_until < n < length}
            if state:
                stops.add(length)
            prefix, fallbacks = self._computed(running), running.fallback_positions
            self.prefix_cache.add(request.cache_key, request.tokens, prefix, stops, fallbacks)
            running.cached_until = length

    def needs_state(self, running: RunningSequence) -> bool:
        """Whether a recurrent state is to be cached here, which drafts must then not run past."""
        if not self._table.recurrent:
            return False
        self.plan_checkpoints(running)
        return running.length in running.state_save_positions

    def spare_states(self, running: int) -> int:
        """The recurrent states that neither so many sequences nor the prefix cache count on."""
        plan = self._runner.plan.kv_cache
        kept = plan.states + plan.swap_states - plan.running_states
        available = self._table.states.free + max(0, self.prefix_cache.states - kept)
        return min(plan.running_states - 2 * running, available - running)

    def drop_rejected_drafts(self, running: RunningSequence) -> None:
        self._table.roll_back(running.sequence, running.length)

    def holds(self, running: RunningSequence, pages: Set[int], states: Set[int]) -> bool:
        """Whether the sequence holds any of these pages or recurrent states."""
        own = self._table.prefix(running.sequence)
        return own.state in states or not pages.isdisjoint(own.pages)

    def discard_failed_step(self, running: RunningSequence) -> None:
        """Drop the recurrent state and the failed step's tokens. `free_pages` must follow."""
        self._table.release_pages_after(running.sequence, running.length)
        self._table.states.hold(BLANK_STATE)
        self._table.set_state(running.sequence, BLANK_STATE)

    def offer_snapshot(self, running: RunningSequence) -> None:
        """Let the request save its KV cache, for a state or a prompt cache."""
        running.request.save_snapshot(lambda: self._runner.kv_cache.read(self._computed(running)))

    def persist(self, running: RunningSequence) -> None:
        """After a step, copy what a sequence has computed for its disk cache, if it has one."""
        request, length = running.request, running.length
        if running.disk and not request.rewritten:
            checkpoint = running.at_branch_point
            running.disk.save(
                functools.partial(self._computed, running), length, checkpoint=checkpoint
            )

    def persist_end(self, running: RunningSequence) -> None:
        """The same for a sequence that has ended or was cancelled."""
        if running.disk and not running.request.rewritten:
            exact = self._table.length(running.sequence) == running.length
            running.disk.save_all(self._computed(running), state=exact)

    def free_pages(self, running: RunningSequence) -> None:
        """Free a sequence's KV pages. The prefix cache keeps them until it must evict them."""
        running.fallback_positions.discard(running.length)
        # After a step that was never delivered, the state has seen more tokens than `length`.
        self.cache_prefix(running, state=self._table.length(running.sequence) == running.length)
        self._table.truncate(running.sequence, 0)

    def trim_prefix_cache(self, running: list[RunningSequence]) -> None:
        """Evict until the prefix cache's pages, sliding windows and states fit in `cache_ram`.

        The latest request's entries are kept, and a few checkpoints. The kind that uses most memory
        is evicted first.
        """
        table, cache, windows = self._table, self.prefix_cache, self._table.windows
        plan = self._runner.plan.kv_cache
        budget, unit = plan.prefix_cache_bytes, plan.units
        # Without this, one short request would cut off the end of a chat that exceeds the budget.
        exempt = self._longest if plan.keeps_longest else 0

        def sizes(held: int) -> tuple[int, int, int]:
            kept = windows.kept if windows else 0
            pages = max(0, table.allocator.used - held - exempt)
            return pages * unit.page, kept * unit.window_page, cache.states * unit.state

        if sum(sizes(0)) <= budget:
            return
        held = len(self._held(running))
        cap = _equal_cap(sizes(held), budget)
        while cache.states > _MIN_CHECKPOINTS and cache.states * unit.state > cap:
            cache.evict_checkpoint()
        if windows:
            windows.keep_only(max(cap // unit.window_page, _MIN_CHECKPOINTS * windows.window_pages))
        room = max(cap, budget - sum(sizes(held)[1:]))
        cache.evict_until(lambda: sizes(held)[0] <= room)

    def make_room(self, counts: Mapping[int, int], *, snapshots: int = 0) -> bool:
        """Evict until these sequences can each take their count of tokens, if that is enough."""
        table, cache, states = self._table, self.prefix_cache, len(counts) + snapshots
        while table.recurrent and table.states.free < states and cache.evict_checkpoint():
            pass

        needed = table.needed(counts)

        def fit() -> bool:
            return needed <= table.num_free_pages

        if fit() or cache.evict_until(fit):
            return True
        # Evicting a page that is in use frees none, but may save a copy or make its parent a leaf.
        return cache.evict_until(lambda: table.needed(counts) <= table.num_free_pages, shared=True)

    def _find(self, request: Request, *, from_state: bool) -> tuple[Prefix, int]:
        """Look a request up in one of its two trees, which becomes its own."""
        request.from_state = from_state
        reuses = self._reuse and request.uses_prefix_cache
        tokens = request.tokens[: request.output_positions.start if reuses else 0]
        return self.prefix_cache.find(request.cache_key, tokens)

    def _attach_state(self, new: RunningSequence) -> None:
        """Lengthen a new sequence from a state that was loaded earlier, or from its own."""
        request = new.request

        def is_worth(length: int) -> bool:
            """Nearly all chats start alike, which must not keep them all off the disk."""
            half = (request.output_positions.start - new.length) // 2
            return length - new.length > (min(half, _MIN_STATE_TOKENS) if new.disk else 0)

        if new.disk:
            prefix, _ = self._find(request, from_state=True)
            request.from_state = is_worth(prefix.length)
            if request.from_state:
                self._table.adopt(new.sequence, prefix)
                new.length, new.disk = prefix.length, None
        if (saved := request.load_snapshot(new.length)) and is_worth(saved[1]):
            snapshot, length = saved
            request.from_state, new.disk = True, None
            self._restore(new, length, 0, lambda to: self._runner.kv_cache.write(to, snapshot))

    def _attach_disk(self, new: RunningSequence, scope: DiskScope) -> int:
        """Lengthen a new sequence from its disk cache. Return how many tokens have pages there."""
        request, windows = new.request, self._table.windows
        disk = DiskSequence(scope, self._runner, request.tokens, short_rope=request.short_rope)
        if request.isolated_until:  # A NaN in its pages may have reached the disk.
            disk.discard()
            return 0
        reusable = request.output_positions.start
        while True:
            found = disk.find(reusable)
            # A few tokens run sooner than a segment is read.
            few = found.length < new.length + PAGE_SIZE and (new.length or found.length < reusable)
            if few or not found.length:
                break
            kept = new.length // PAGE_SIZE
            if windows:
                kept = min(kept, windows.first_page(found.length))
            try:
                self._restore(new, found.length, kept, functools.partial(disk.load, found, kept))
                break
            except StateError:  # That segment is gone now, and those before it may still serve.
                prefix, _ = self.find_prefix(request)
                self._table.adopt(new.sequence, prefix)
                new.length = prefix.length
        disk.start(self._computed(new), request.branch_points)
        new.disk = disk
        return found.matched

    def _restore(
        self, new: RunningSequence, length: int, kept: int, write: Callable[[Prefix], None]
    ) -> None:
        """Lengthen a new sequence, whose first `kept` pages stay, with what `write` fills in."""
        table, more = self._table, {new.sequence: length - kept * PAGE_SIZE}
        table.release_pages_after(new.sequence, kept * PAGE_SIZE)
        new.length = 0
        try:
            if not self.make_room(more):
                return
            table.extend(more)
            if table.recurrent:
                table.set_state(new.sequence, table.states.take())
            if table.windows:
                table.windows.allocate({new.sequence: length}, (), blank=True)
            write(table.prefix(new.sequence))
            new.length = length
        finally:
            if not new.length:
                table.truncate(new.sequence, 0)
        self.cache_prefix(new, state=True)

    def _computed(self, running: RunningSequence) -> Prefix:
        """A sequence's pages and state, without the tokens of a step that was launched ahead."""
        prefix, length = self._table.prefix(running.sequence), running.length
        return prefix._replace(length=length, pages=prefix.pages[: pages_for(length)])

    def _held(self, running: Iterable[RunningSequence]) -> set[int]:
        return set().union(*(self._table.pages(one.sequence) for one in running))


def _equal_cap(sizes: Iterable[int], budget: int) -> int:
    """The highest cap on each size that brings their sum within the budget."""
    rest = sorted(sizes)
    while len(rest) > 1 and rest[0] * len(rest) <= budget:
        budget -= rest.pop(0)
    return budget // len(rest)
