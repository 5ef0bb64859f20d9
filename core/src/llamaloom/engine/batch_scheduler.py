"""Continuous batching: which requests run, which are preempted, and what each step computes."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..errors import ContextOverflowError
from ..runtime.runner import ModelRunner
from .cache_log import log_reuse
from .kv_cache_manager import KVCacheManager
from .requests.base import RequestGroup
from .running_sequence import RunningSequence
from .scheduling.admission import Admission
from .scheduling.fairness import Shares
from .scheduling.token_budget import TokenBudget
from .speculative.drafter import DraftFailure
from .speculative.speculator import Speculator

_PLACEHOLDER = 0


class SchedulerOutput(NamedTuple):
    """The work of one step, for `StepExecutor`. The KV cache has room for all of it."""

    num_scheduled_tokens: dict[RunningSequence, int]
    draft_tokens: dict[RunningSequence, list[int]]
    """They follow a sequence's scheduled tokens, and are not counted among them."""


def can_overlap(scheduled: Mapping[RunningSequence, int]) -> bool:
    """Encoding an image, or looking for the source of a NaN, needs the device to itself."""
    return not any(
        running.isolated or (running.request.image_spans and running.image_spans_in(count))
        for running, count in scheduled.items()
    )


class BatchScheduler:
    """Admits, schedules, preempts and finishes requests. Only the engine loop may change it."""

    def __init__(self, runner: ModelRunner, speculator: Speculator | None = None) -> None:
        self._runner, self.speculator = runner, speculator
        self.kv_cache_manager = KVCacheManager(runner)
        self.preemptions = 0
        self.before_leaving: Callable[[RunningSequence], None] = lambda _: None
        """Called with a sequence that is about to be finished or requeued."""
        self._running: list[RunningSequence] = []  # Oldest first.
        self._parked: RunningSequence | None = None  # Only while it is idle.
        # Any thread appends to this, so that no step has to walk the waiting queue.
        self._abandoned: deque[RequestGroup] = deque()
        self._admission = Admission(runner, self.kv_cache_manager, self._running)
        self._budget = TokenBudget(runner, self._running)
        self.chunk_size = self._budget.chunk_size

    @property
    def idle(self) -> bool:
        return not (self._admission.queue or self._running)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def sequences(self) -> Sequence[RunningSequence]:
        """A copy of the running sequences, oldest first."""
        return self._running.copy()

    def add(self, group: RequestGroup) -> None:
        if self.idle:
            self._budget.steps_when_idle = self._budget.steps
        if not self._unpark(group):
            self._admission.queue.add(group)
        group.on_abandon = self._abandoned.append
        if group.cancelled:
            self._abandoned.append(group)

    def interrupt_long_prefill_for(self, group: RequestGroup) -> None:
        """Keep a long prefill from delaying a small group that was just submitted. Thread-safe."""
        plan, tokens = self._runner.plan, len(group.requests[0].tokens)
        can_start = plan.model.decoder_only and self.running < plan.max_sequences
        delayed = can_start and self._budget.delayed_by_long_prefill(group, tokens)
        if delayed and self.chunk_size.contend():
            self._runner.abort_flag.set(True)

    def admit(self) -> None:
        """Drop cancelled requests and start waiting ones, preempting where fairness asks it."""
        self._drop_cancelled()
        if not self._admission.queue:
            return
        for request, found, victims in self._admission.admit():
            for victim in victims:
                self._preempt(victim)
            self._running.append(new := RunningSequence(request))
            try:
                if victims:  # Preempting them has changed the prefix cache.
                    found = self.kv_cache_manager.find_prefix(request)
                with log_reuse(self.kv_cache_manager.prefix_cache, new, found[0].length):
                    self.kv_cache_manager.attach(new, *found)
                request.start(new.length)
            except BaseException as error:
                self.finish(new, error)
                continue
            self.kv_cache_manager.trim_prefix_cache(self._running)
            if not (new.left or request.suspended):
                self.finish(new)

    def schedule(self) -> SchedulerOutput | None:
        """Choose the next step's tokens, and preempt requests until the KV cache has room."""
        while ready := [running for running in self._running if not running.request.suspended]:
            scheduled = self._budget.divide(ready)
            try:
                drafts = self._propose_drafts(scheduled)
            except DraftFailure as failure:
                blamed = next(one for one in scheduled if one.request is failure.request)
                self.finish(blamed, failure.__cause__)
                return None
            if drafts or self._make_room(scheduled, drafts):
                self._budget.count_step(next(iter(scheduled)).step_kind)
                return SchedulerOutput(scheduled, drafts)
            if len(self._running) == 1:
                error = ContextOverflowError("The KV cache has no free page left.")
                self.finish(self._running[0], error)
            else:
                self._preempt(max(self._running, key=Shares(self._running).rank))
        return None

    @contextmanager
    def assuming_done(
        self, scheduled: Mapping[RunningSequence, int]
    ) -> Iterator[Mapping[RunningSequence, range]]:
        """Within this, sequences are as they will be after a step that is still being computed.

        Those that will sample a token and go on have a placeholder for it. They are yielded.
        """
        sampling = {}
        for running, count in scheduled.items():
            if count == running.left and running.request.will_sample:
                sampling[running] = running.request.output_positions
        for running, count in scheduled.items():
            running.length += count
        for running in sampling:
            running.request.tokens.append(_PLACEHOLDER)
            running.request.output_positions = range(running.length, running.length + 1)
        try:
            yield sampling
        finally:
            for running, count in scheduled.items():
                running.length -= count
            for running, positions in sampling.items():
                running.request.tokens.pop()
                running.request.output_positions = positions

    def schedule_ahead(
        self, last: Mapping[RunningSequence, int]
    ) -> dict[RunningSequence, int] | None:
        """`schedule` within `assuming_done(last)`. It gives None if that step must end first.

        Drafts start from the sampled tokens, and whom to preempt depends on who finishes.
        """
        ready = [one for one in self._running if one.left and not one.request.suspended]
        if not ready or (self.speculator and any(r.request.max_draft_tokens() > 0 for r in ready)):
            return None
        # The next step could reuse a part of a sliding window that has yet to be kept.
        if self._runner.pages.windows and any(
            running.length - count < stop <= running.length
            for running, count in last.items()
            for stop in running.state_save_positions
        ):
            return None
        scheduled = self._budget.divide(ready)
        if not (can_overlap(scheduled) and self._make_room(scheduled, {})):
            return None  # It has not had its turn.
        self._budget.count_step(next(iter(scheduled)).step_kind)
        return scheduled

    def update(self, running: RunningSequence) -> None:
        """After a request has taken its outputs, finish it, requeue it or let it run on."""
        request, running.last_step = running.request, self._budget.steps
        self.kv_cache_manager.plan_checkpoints(running)
        self.kv_cache_manager.persist(running)
        if request.rewritten:
            self.requeue(running)
            request.rewritten, request.isolated_until = False, 0
        elif not (running.left or request.suspended):
            self.finish(running)
        elif request.outgrew_short_rope and not request.suspended:
            self.requeue(running)

    def requeue(self, running: RunningSequence) -> None:
        """Put a request first in the waiting queue. It restarts from the prefix cache."""
        self.before_leaving(running)
        self._free(running)
        running.request.uses_prefix_cache = True
        running.request.choose_rope()
        self._admission.put_back(running.request)

    def finish(self, running: RunningSequence, error: BaseException | None = None) -> None:
        """End a running request, free its KV pages and tell its group."""
        self.before_leaving(running)
        request = running.request
        try:
            if not error:
                self.kv_cache_manager.persist_end(running)
                if not running.left:
                    self.kv_cache_manager.offer_snapshot(running)
                request.finish()
        except BaseException as raised:
            error = raised
        # Before it leaves, so that the latest request's pages always stay cached.
        self.kv_cache_manager.trim_prefix_cache(self._running)
        alone = self._running == [running] and not self._admission.queue
        if request.parks and alone and not (error or running.left or running.disk):
            self._parked = self._running.pop()
        else:
            self._free(running)
        request.group.end(request, error)

    def fail_all(self, error: BaseException) -> None:
        for running in self.sequences:
            self.finish(running, error)
        for group in self._admission.queue.groups():
            for request in self._admission.remove(group):
                group.end(request, error)

    def _unpark(self, group: RequestGroup) -> bool:
        """Hand the parked sequence to the group if that continues it, or else free it."""
        parked, self._parked = self._parked, None
        if not parked:
            return False
        self._running.append(parked)
        last, [request, *others] = parked.request, group.requests
        if request.continues and request.continues() is last and not (others or request.disk_scope):
            request.from_state, request.admission_order = last.from_state, last.admission_order
            if request.cache_key == last.cache_key:
                parked.request = request
                return True
        self._free(parked)
        return False

    def _preempt(self, running: RunningSequence) -> None:
        """Free a request's slot and KV pages for others. What is evicted will be recomputed."""
        self.preemptions += 1
        self.requeue(running)

    def _free(self, running: RunningSequence) -> None:
        self._running.remove(running)
        self.kv_cache_manager.free_pages(running)
        self._admission.on_pages_freed()
        if self.speculator:
            self.speculator.release(running)

    def _drop_cancelled(self) -> None:
        while self._abandoned:
            group = self._abandoned.popleft()
            for request in self._admission.remove(group):
                try:
                    request.finish()
                except BaseException as error:
                    group.end(request, error)
                else:
                    group.end(request)
        for running in [r for r in self._running if r.request.group.cancelled]:
            self.finish(running)

    def _propose_drafts(
        self, scheduled: Mapping[RunningSequence, int]
    ) -> dict[RunningSequence, list[int]]:
        """No request is preempted for draft tokens: they are dropped if they do not fit."""
        if not self.speculator or next(iter(scheduled)).isolated:
            return {}
        plan = self._runner.plan
        room = plan.max_batch_tokens - sum(scheduled.values())
        if plan.kv_cache.states:  # Each further token takes a state.
            more = sum(scheduled.values()) - len(scheduled)
            room = min(room, self.kv_cache_manager.spare_states(self.running) - more)
        if plan.kv_cache.draft_layers:  # A draft head writes to the cells that its tokens will get.
            most = min(room, self.speculator.max_tokens)
            counts = {r.sequence: 1 + most for r in scheduled if r.left == 1}
            self.kv_cache_manager.make_room(counts)
        drafts = self.speculator.propose(scheduled, room)
        return drafts if drafts and self._make_room(scheduled, drafts) else {}

    def _make_room(
        self, scheduled: Mapping[RunningSequence, int], drafts: Mapping[RunningSequence, list[int]]
    ) -> bool:
        counts = {running.sequence: count for running, count in scheduled.items()}
        for running, draft in drafts.items():
            counts[running.sequence] += len(draft)
        snapshots = sum(counts[running.sequence] - 1 for running in drafts)
        return self.kv_cache_manager.make_room(counts, snapshots=snapshots)
