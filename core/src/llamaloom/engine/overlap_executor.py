"""Overlap scheduling: Python prepares the next step, and delivers the last, while a device works.

device  |        step N         |  |           step N + 1            |
Python     prepare N + 1   wait  ^^  deliver N   admit   prepare N + 2
                                 read N's logits, fill in the tokens, launch N + 1
"""

import math
import time
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ..runtime.base_runner import Cancelled
from ..runtime.pending_step import PendingStep
from ..runtime.runner import ModelRunner
from .batch_builder import make_batch
from .batch_scheduler import BatchScheduler, can_overlap
from .decoding.batch_sampler import BatchSampler, Forecast, RowSampler
from .requests.base import Floats, Request
from .running_sequence import RunningSequence
from .step_executor import StepExecutor, StepRows


@dataclass(eq=False)
class _Step:
    """A step between its preparation and its delivery."""

    rows: StepRows
    pending: PendingStep
    live: dict[RunningSequence, tuple[int, range]]
    """The sequences that were not withdrawn, with their first row and their output positions."""
    launched_at: float = 0.0


class _Outcome(NamedTuple):
    """What came of a step."""

    results: list[Floats]
    finite: bool
    seconds: float
    timed: bool
    """Whether those seconds were the device's. Building the next graph may have outlasted it."""


class _Placeholder(NamedTuple):
    """A row of the next batch, and the row of the last step's outputs that gives its token."""

    row: int
    source: int
    request: Request


@dataclass(eq=False)
class _Placeholders:
    """The rows of a step whose tokens are yet to be sampled from the outputs of the one before."""

    sampler: BatchSampler | RowSampler | None = None
    forecast: list[_Placeholder] = field(default_factory=list)
    """Those that `sampler` fills."""
    others: list[_Placeholder] = field(default_factory=list)
    """Those whose requests run their own sampler chain before the launch."""

    def settle(self) -> None:
        """Spare requests their own sampling, where `sampler` is sure of its tokens."""
        choices = self.sampler.choices() if self.sampler else []
        for _, source, request in self.forecast:
            if choice := choices[source]:
                request.foresee(choice)


class OverlapExecutor(StepExecutor):
    """A `StepExecutor` that keeps the device one step ahead of the requests.

    A launched step is provisional. Requests get their outputs as on the plain path, and one that
    then does not go on as the step assumed is withdrawn from it. So the answers are the same.
    """

    def __init__(
        self, runner: ModelRunner, scheduler: BatchScheduler, end_tokens: Container[int]
    ) -> None:
        super().__init__(runner, scheduler)
        self._end_tokens, self._vocab_size = end_tokens, runner.vocab_size
        self._launched: _Step | None = None  # Not yet committed.
        self._failure: tuple[list[RunningSequence], BaseException] | None = None
        self._sampler: BatchSampler | None = None
        self.steps_ahead = 0
        """How many steps were launched before the one before them was delivered."""
        self.withdrawals = 0
        """How often a sequence was withdrawn from a launched step."""
        scheduler.before_leaving = self._withdraw

    def step(self) -> None:
        self._runner.abort_flag.set(False)
        self._scheduler.admit()
        self._resume_suspended()
        if not self._launched and (output := self._scheduler.schedule()):
            scheduled = output.num_scheduled_tokens
            if output.draft_tokens or not can_overlap(scheduled):
                return self.execute(output)
            if step := self._prepare(scheduled):
                self._launch(step)
        if self._launched:
            self._complete(self._launched)
        if self._failure:  # Only now have the requests had all that came before it.
            (sequences, error), self._failure = self._failure, None
            self._fail([one for one in self._scheduler.sequences if one in sequences], error)
        return None

    def _complete(self, step: _Step) -> None:
        """Launch the next step as soon as this one is done, and then deliver this one."""
        self._launched = None
        step.pending.commit()
        try:
            with step.pending.guards:
                outcome = self._hand_over(step)
        except BaseException as error:
            for running in step.live:
                self._withdraw(running)
                self._kv_cache_manager.discard_failed_step(running)
            return self._fail(step.live, error)
        finally:
            if not self._launched:
                self.in_flight = {}
        self._record(step.rows, outcome.seconds, timed=outcome.timed)
        if failed := self._deliver(step.rows, outcome.results, step.live, finite=outcome.finite):
            self._contain_nan(failed, None)
        if following := self._launched:
            for running in [one for one in following.live if not _as_assumed(one, following)]:
                self._withdraw(running)
        return None

    def _hand_over(self, step: _Step) -> _Outcome:
        """Wait for a step, and launch the next one if it can be."""
        started = time.perf_counter()
        following, placeholders = self._prepare_next(step)
        preparing = time.perf_counter() - started
        try:
            results = self._runner.collect(step.pending)
            # From here to the launch, the device is idle.
            seconds = time.perf_counter() - step.launched_at
            finite = _finite(results, top=step.pending.key.top)
            if following and finite:  # A NaN is contained with nothing in flight.
                if self._fill(following, placeholders, results):
                    ready = following
                    following = None  # It is no longer ours to discard.
                    self._launch(ready)
                    self.steps_ahead += 1 if self._launched else 0
                placeholders.settle()
        finally:
            if following:
                self._runner.discard(following.pending)
        return _Outcome(results, finite, seconds, timed=2 * preparing < seconds)

    def _prepare_next(self, step: _Step) -> tuple[_Step | None, _Placeholders]:
        """Schedule and prepare the step after one that is being computed."""
        following, placeholders = None, _Placeholders()
        counts = {running: step.rows.scheduled[running] for running in step.live}
        with self._scheduler.assuming_done(counts) as sampling:
            if scheduled := self._scheduler.schedule_ahead(counts):
                following = self._prepare(scheduled)
        if not following:
            return None, placeholders
        forecasts, source = [Forecast()] * len(step.rows.batch.outputs), 0
        for running, positions in zip(step.rows.scheduled, step.rows.positions, strict=True):
            if running in sampling and running in following.live:
                placeholder = _Placeholder(following.live[running][0], source, running.request)
                if step.pending.key.top and (forecast := running.request.forecast()):
                    forecasts[source] = forecast
                    placeholders.forecast.append(placeholder)
                else:
                    placeholders.others.append(placeholder)
            source += len(positions)
        if placeholders.forecast and len(forecasts) == 1:
            placeholders.sampler = RowSampler(forecasts[0])
        elif placeholders.forecast:
            if not (self._sampler and self._sampler.renew(forecasts)):
                self._sampler = BatchSampler(
                    forecasts, self._runner.plan.gpu_top_k, self._vocab_size
                )
            self._sampler.warm_up()
            placeholders.sampler = self._sampler
        return following, placeholders

    def _fill(self, step: _Step, placeholders: _Placeholders, results: list[NDArray[Any]]) -> bool:
        """Give a step the tokens that `results` lead to. Return whether it is worth running."""
        tokens, ends, vocab_size = step.pending.batch.tokens, self._end_tokens, self._vocab_size
        chosen = placeholders.sampler(*results) if placeholders.sampler else []
        useful = len(step.live) - len(placeholders.forecast) - len(placeholders.others)
        for row, source, _ in placeholders.forecast:
            if 0 <= (token := chosen[source]) < vocab_size and token not in ends:
                tokens[row] = token
                useful += 1
        for row, source, request in placeholders.others:
            early = request.sample_early([rows[source : source + 1] for rows in results])
            if early is not None and 0 <= early < vocab_size and early not in ends:
                tokens[row] = early
                useful += 1
        return useful > 0

    def _prepare(self, scheduled: dict[RunningSequence, int]) -> _Step | None:
        names = next(iter(scheduled)).output_names
        try:
            batch, positions = make_batch(scheduled, {}, {})
            top = bool(names) and all(running.request.top_k_suffices for running in scheduled)
            pending = self._runner.prepare(batch, names, top=top)
        except BaseException as error:
            self._failure = list(scheduled), error
            return None
        members = zip(scheduled, pending.batch.members, positions, strict=True)
        live = {running: (member.rows[0], wanted) for running, member, wanted in members}
        return _Step(StepRows(scheduled, batch, positions), pending, live)

    def _launch(self, step: _Step) -> None:
        scheduled = self.in_flight = step.rows.scheduled
        self._scheduler.chunk_size.begin_step(len(step.rows.batch.tokens))
        step.launched_at = time.perf_counter()
        try:
            # One that was cancelled before `in_flight` was set has not set the abort flag.
            if all(running.request.group.cancelled for running in scheduled):
                raise Cancelled
            self._runner.launch(step.pending)
        except BaseException as error:
            self.in_flight, self._failure = {}, (list(scheduled), error)
            self._runner.discard(step.pending)
        else:
            self._launched = step

    def _withdraw(self, running: RunningSequence) -> None:
        """Take a sequence out of the launched step, if it is in it."""
        if (step := self._launched) and step.live.pop(running, None):
            self.withdrawals += 1
            step.pending.withdraw(running.sequence)
            if not step.live:  # An engine with no request leaves nothing running.
                self._launched, self.in_flight = None, {}
                self._runner.discard(step.pending)


def _finite(results: list[Floats], *, top: bool) -> bool:
    if top:  # A row of a shortlist is finite throughout, or nowhere.
        return math.isfinite(sum(results[0][:, 0].tolist()))
    return not (results and results[0].size) or math.isfinite(results[0].max())


def _as_assumed(running: RunningSequence, step: _Step) -> bool:
    """Whether a step has the tokens that the request now has next, and the outputs it wants."""
    request, count = running.request, step.rows.scheduled[running]
    row, positions = step.live[running]
    start, end, wanted = running.length, running.length + count, request.output_positions
    return (
        not request.suspended
        and request.tokens[start:end] == step.pending.batch.tokens[row : row + count].tolist()
        and range(max(start, wanted.start), min(end, wanted.stop)) == positions
    )
