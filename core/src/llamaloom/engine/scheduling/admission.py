"""Admission: which waiting request starts next, and which running ones are preempted for it."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from ...memory import PAGE_SIZE, Prefix, common_length
from ...runtime.runner import ModelRunner
from ..kv_cache_manager import KVCacheManager
from ..requests.base import Request, RequestGroup
from ..running_sequence import RunningSequence
from .fairness import Shares, preemptible
from .waiting_queue import WaitingQueue


class Admission:
    """The policy that starts requests. `running` is the scheduler's list, which this only reads."""

    def __init__(
        self,
        runner: ModelRunner,
        kv_cache_manager: KVCacheManager,
        running: Sequence[RunningSequence],
    ) -> None:
        self._plan, self._checkpointed = runner.plan, runner.pages.checkpointed
        self._kv_cache_manager, self._running = kv_cache_manager, running
        self.queue = WaitingQueue()
        # Each waits until a running sequence has prefilled their shared prefix, of this length.
        self._deferred: dict[RequestGroup, tuple[RunningSequence, int]] = {}
        self._blocked: set[RequestGroup] = set()  # Until pages are freed.
        self._admissions = itertools.count()

    def admit(self) -> Iterator[tuple[Request, tuple[Prefix, int], list[RunningSequence]]]:
        """Yield each request to start, its cached prefix, and the sequences to preempt first.

        The caller must preempt them and start the request before it asks for the next.
        """
        for waiting, (other, length) in list(self._deferred.items()):
            if other.length >= length or other not in self._running:
                del self._deferred[waiting]
        satisfied = set[Hashable]()  # Cache salts that have their share of the slots.
        preempted = 0
        while group := self.queue.next(Shares(self._running), self._is_held_up, satisfied):
            request = self.queue.requests(group)[0]
            if not (self._has_free_slot(self._running) or any(self._preemptible(request))):
                satisfied.add(group.cache_salt)
                continue
            prefix, matched = self._kv_cache_manager.find_prefix(request)
            if self._defer(group, prefix.length):
                continue
            if request.admission_order == math.inf:
                request.admission_order = next(self._admissions)
            if (victims := self._victims(request, prefix)) is None:
                self._blocked.add(group)
                continue
            yield self.queue.take(group), (prefix, matched), victims
            if (preempted := preempted + len(victims)) > self._plan.max_sequences:
                return  # The rest can wait for the next step.

    def on_pages_freed(self) -> None:
        """A sequence has left, so prompts that wait for pages may fit."""
        self._blocked.clear()

    def put_back(self, request: Request) -> None:
        self.queue.put_back(request)
        self._deferred.pop(request.group, None)

    def remove(self, group: RequestGroup) -> Sequence[Request]:
        """Take a group off the queue, and return its requests that were waiting."""
        self._deferred.pop(group, None)
        self._blocked.discard(group)
        return self.queue.remove(group)

    def _is_held_up(self, group: RequestGroup) -> bool:
        return group in self._deferred or group in self._blocked

    def _has_free_slot(self, running: Sequence[RunningSequence]) -> bool:
        if self._plan.model.causal:
            return len(running) < self._plan.max_sequences
        return sum(one.left for one in running) < self._plan.max_batch_tokens

    def _preemptible(self, request: Request) -> Iterator[RunningSequence]:
        """An encoder's sequences all end in their first step, so none is worth preempting."""
        return preemptible(request, self._running if self._plan.model.causal else ())

    def _victims(self, request: Request, prefix: Prefix) -> list[RunningSequence] | None:
        """The sequences to preempt for the request to start, or None if it cannot start yet."""

        def suffice(leaving: list[RunningSequence]) -> bool:
            staying = [one for one in self._running if one not in leaving]
            return not staying or (
                self._has_free_slot(staying)
                and self._kv_cache_manager.fits(request, prefix, staying)
            )

        if suffice([]):
            return []
        if not suffice(most := list(self._preemptible(request))):
            return None
        return next(most[:count] for count in range(1, len(most) + 1) if suffice(most[:count]))

    def _defer(self, group: RequestGroup, cached: int) -> bool:
        requests = self.queue.requests(group)
        if shared := self._shared_prefill(requests[0], cached):
            self._deferred[group] = shared
            if self._checkpointed:  # Those behind it may need states kept too.
                for request in itertools.islice(requests, 1, self._plan.max_sequences):
                    self._shared_prefill(request, cached)
        return bool(shared)

    def _shared_prefill(self, request: Request, cached: int) -> tuple[RunningSequence, int] | None:
        """A running prefill with a common prefix of a page or more, and that prefix's length.

        The prefill will end a chunk there, so that its state is cached.
        """
        if not self._plan.model.decoder_only or not request.uses_prefix_cache:
            return None
        for other in self._running:
            most = min(request.output_positions.start, other.request.output_positions.start)
            if (
                most > other.length
                and most >= cached + PAGE_SIZE
                and request.cache_key == other.request.cache_key
            ):
                shared = min(most, common_length(request.tokens, other.request.tokens))
                if shared > other.length and shared >= cached + PAGE_SIZE:
                    other.state_save_positions.add(shared)
                    return other, shared
        return None
