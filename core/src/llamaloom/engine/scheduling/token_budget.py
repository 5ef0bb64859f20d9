"""Divides each step's token budget among decodes and prefill chunks."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence

from ...runtime.runner import ModelRunner
from ..requests.base import RequestGroup
from ..running_sequence import RunningSequence
from .chunked_prefill import ChunkSize

FEW_TOKENS = 8
"""So few tokens without outputs hardly change what a step costs."""
_MAX_LOGIT_ROWS = 128  # Of one request in one step. A row has up to a megabyte.


class TokenBudget:
    """The policy that gives each running sequence its number of tokens in the next step."""

    def __init__(self, runner: ModelRunner, running: Sequence[RunningSequence]) -> None:
        self._plan, self._recurrent, self._running = runner.plan, runner.pages.recurrent, running
        self.chunk_size = ChunkSize()
        self.steps = 0
        self.steps_when_idle = 0
        self._turns: dict[Hashable, int] = {}  # The last step of each kind.

    def count_step(self, kind: Hashable) -> None:
        self._turns[kind] = self.steps = self.steps + 1

    def divide(self, ready: list[RunningSequence]) -> dict[RunningSequence, int]:
        """Serve decodes first. Of the rest, the shortest prefills get half, and the oldest half."""
        eligible = [running for running in ready if running.isolated][:1] or ready
        kind = min((r.step_kind for r in eligible), key=lambda k: self._turns.get(k, -1))
        alike = [running for running in eligible if running.step_kind == kind]
        budget = self._plan.max_batch_tokens
        if not alike[0].output_names:  # An encoder-decoder's encoder reads each input whole.
            totals = itertools.accumulate(
                (running.request.num_encoder_tokens for running in alike), initial=0
            )
            fitting = zip(alike, totals, strict=False)
            return {r: r.request.num_encoder_tokens for r, before in fitting if before < budget}
        if not self._plan.model.causal:
            return {running: running.left for running in alike}
        decodes = sorted((r for r in alike if r.left == 1), key=lambda r: r.last_step)
        if not (prefills := [running for running in alike if running.left > 1]):
            return dict.fromkeys(decodes[:budget], 1)
        scheduled = dict.fromkeys(decodes[: budget - 1], 1)
        room = self._prefill_room(prefills, budget - len(scheduled))
        with_image = next(
            (r for r in prefills if r.request.image_spans and r.image_spans_in(r.left)), None
        )
        shortest_first = sorted(prefills, key=lambda running: running.left)
        for order, spare in (shortest_first, room - room // 2), (prefills, 0):
            for running in order:
                had = scheduled.get(running, 0)
                longest = self._longest_chunk(running, takes_image=running is with_image)
                if (more := min(longest - had, room - spare)) > 0:
                    scheduled[running], room = had + more, room - more
        return self._with_whole_image(scheduled, with_image) if with_image else scheduled

    def delayed_by_long_prefill(self, group: RequestGroup, tokens: int) -> bool:
        """Whether a prefill of at most half a batch is beside another group's of over a batch.

        This one rule both interrupts a step and keeps the next ones short. Any thread may ask.
        """
        others: Counter[RequestGroup] = Counter()
        for running in list(self._running):
            if running.left > 1 and running.request.group is not group:
                others[running.request.group] += len(running.request.tokens)
        return 2 * tokens <= self._plan.max_batch_tokens < max(others.values(), default=0)

    def _prefill_room(self, prefills: list[RunningSequence], room: int) -> int:
        """Keep the step short if other requests wait for it."""
        # Of requests that come together, the first would otherwise make all the others take turns.
        if self.steps == self.steps_when_idle + 1 and sum(r.left for r in prefills) <= room:
            return room
        shortest = min(prefills, key=lambda running: running.left)
        if (
            any(running.left == 1 for running in self._running)
            or self.chunk_size.contended
            or self.delayed_by_long_prefill(shortest.request.group, shortest.left)
        ):
            return min(room, self.chunk_size.tokens)
        return room

    def _longest_chunk(self, running: RunningSequence, *, takes_image: bool) -> int:
        """A step has at most one image, because all its requests wait for the vision encoder."""
        request, first_output = running.request, running.request.output_positions.start
        image_starts = [span.start for span in running.image_spans_in(running.left)]
        ends = [len(request.tokens), *(image_starts[1:] if takes_image else image_starts)]
        if self._recurrent:
            ends += [stop for stop in running.state_save_positions if stop > running.length]
        if self._plan.signature.shares_memory and first_output > running.length + FEW_TOKENS:
            ends.append(first_output)  # A step with no outputs leaves the last layers out.
        if "logits" in request.output_names:
            ends.append(max(first_output, running.length) + _MAX_LOGIT_ROWS)
        return min(ends) - running.length

    def _with_whole_image(
        self, scheduled: dict[RunningSequence, int], owner: RunningSequence
    ) -> dict[RunningSequence, int]:
        """If a chunk would split a bidirectional image span, other requests make way for it."""
        count = scheduled.get(owner, 0)
        for span in owner.image_spans_in(count):
            if span.bidirectional and owner.length + count < span.end:
                whole = span.end - owner.length
                if whole > self._plan.max_batch_tokens:
                    return scheduled | {owner: span.start - owner.length}
                decodes = [running for running in scheduled if running.left == 1]
                return dict.fromkeys(decodes[: self._plan.max_batch_tokens - whole], 1) | {
                    owner: whole
                }
        return scheduled
