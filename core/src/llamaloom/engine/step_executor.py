"""Runs what the batch scheduler chose: the forward pass, draft verification and NaN containment."""

import math
import time
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from ..errors import ComputeError, InputError, UnsupportedError
from ..memory import Batch
from ..runtime.base_runner import Cancelled
from ..runtime.runner import ModelRunner
from .batch_builder import make_batch
from .batch_scheduler import BatchScheduler, SchedulerOutput
from .multimodal.image_spans import ImageSpan
from .requests.base import Floats
from .running_sequence import RunningSequence
from .scheduling.time_slice import LONG_SLICE, SHORT_SLICE

_NOT_FINITE = (
    "The model's results hold NaN or infinite values. Its weights may be damaged or may overflow: "
    "download it again, try another quantization, or lower the adapters' scales."
)


class StepRows(NamedTuple):
    """A step's batch, and whose its rows are."""

    scheduled: Mapping[RunningSequence, int]
    batch: Batch
    positions: list[range]
    """For each sequence, the positions whose outputs it gets."""


class StepExecutor:
    """Runs each `SchedulerOutput` on the model, and hands every request its outputs."""

    def __init__(self, runner: ModelRunner, scheduler: BatchScheduler) -> None:
        self._runner, self._scheduler = runner, scheduler
        self._kv_cache_manager = scheduler.kv_cache_manager
        self.in_flight: Mapping[RunningSequence, int] = {}
        """The scheduled tokens of the step that is being computed. Any thread may read it."""
        self.fault: BaseException | None = None
        """Why the latest step failed, if no request was to blame."""
        self.on_step: Callable[[int], None] = lambda _: None
        """Called with the number of requests in each step."""

    def step(self) -> None:
        """Run one iteration of the engine loop."""
        self._runner.abort_flag.set(False)
        self._scheduler.admit()
        self._resume_suspended()
        if output := self._scheduler.schedule():
            self.execute(output)

    def execute(self, output: SchedulerOutput) -> None:
        scheduled, drafts = output
        first = next(iter(scheduled))
        names, suspect = first.output_names, first if first.isolated else None
        try:
            self.in_flight = scheduled
            self._scheduler.chunk_size.begin_step(sum(scheduled.values()))
            if any(running.request.group.cancelled for running in scheduled):
                raise Cancelled
            embeddings = self._encode_images(scheduled)
            started = time.perf_counter()
            batch, output_positions = make_batch(scheduled, drafts, embeddings)
            if names and all(running.request.top_k_suffices for running in scheduled):
                results = self._runner.forward_top_k(batch)
            else:
                results = self._runner.forward(batch, names)
        except BaseException as error:
            self._fail(scheduled, error)
            return
        finally:
            self.in_flight = {}
        rows = StepRows(scheduled, batch, output_positions)
        # A step with nothing to read returns before a GPU has done it.
        timed = bool(batch.outputs) or not self._runner.plan.uses_gpus
        self._record(rows, time.perf_counter() - started, timed=timed)
        failed = self._deliver(rows, results, scheduled, drafts)
        if failed or (suspect and not batch.outputs):
            self._contain_nan(failed, suspect)

    def _deliver(
        self,
        step: StepRows,
        results: list[Floats],
        recipients: Container[RunningSequence],
        drafts: Mapping[RunningSequence, list[int]] | None = None,
        *,
        finite: bool = False,
    ) -> dict[RunningSequence, int]:
        """Hand requests their outputs. Return those that got a NaN, with their counts of tokens.

        With `finite`, the results are known to have none.
        """
        row, failed, suspect = 0, {}, self._runner.spreads_nan and not finite
        for (running, count), positions in zip(step.scheduled.items(), step.positions, strict=True):
            outputs = [rows[row : row + len(positions)] for rows in results]
            row += len(positions)
            if running not in recipients:
                continue
            draft = drafts.get(running) if drafts else None
            if positions and suspect and not math.isfinite(outputs[0].max()):
                failed[running] = count
                if draft:
                    self._kv_cache_manager.drop_rejected_drafts(running)
            elif draft:
                self._attempt(running, self._verify_draft, count, outputs, draft)
            else:
                self._attempt(running, self._advance, count, positions, outputs)
        return failed

    def _resume_suspended(self) -> None:
        """Give each request whose sampling is slow another time slice."""
        sequences = self._scheduler.sequences
        suspended = [running for running in sequences if running.request.suspended]
        seconds = LONG_SLICE if len(suspended) == len(sequences) else SHORT_SLICE
        for running in suspended:
            self._attempt(running, lambda running: running.request.resume(seconds))

    def _encode_images(self, scheduled: Mapping[RunningSequence, int]) -> dict[ImageSpan, Floats]:
        embeddings = {}
        for running, count in scheduled.items():
            for span in running.image_spans_in(count) if running.request.image_spans else ():
                try:
                    embeddings[span] = span.embed(running.request.cache_salt)
                except Exception as error:
                    self._fail([running], error)
                    raise Cancelled from None
        return embeddings

    def _record(self, step: StepRows, seconds: float, *, timed: bool) -> None:
        """Note a step that has succeeded, and how long it took if that was `timed` well."""
        self.fault, batch = None, step.batch
        self.on_step(len(step.scheduled))
        tokens, speculator = len(batch.tokens), self._scheduler.speculator
        if timed:
            self._scheduler.chunk_size.measure(tokens, seconds)
        if speculator and tokens == len(batch.outputs):  # Without its logits a token costs less.
            speculator.costs.note(tokens, seconds)

    def _attempt(
        self, running: RunningSequence, advance: Callable[..., None], *arguments: object
    ) -> None:
        """Run code of one request, so that an exception in it fails that request alone."""
        try:
            advance(running, *arguments)
        except BaseException as error:
            self._abort(running, error)
        else:
            self._scheduler.update(running)

    def _advance(
        self, running: RunningSequence, count: int, positions: range, outputs: list[Floats]
    ) -> None:
        request = running.request
        running.length += count
        stopped = running.length in running.state_save_positions
        if stopped or count > 1:
            self._kv_cache_manager.cache_prefix(running, state=stopped)
        if running.at_branch_point and running.left and self._runner.pages.checkpointed:
            self._kv_cache_manager.offer_snapshot(running)
        request.advance(running.length)
        if positions:
            request.output_positions = range(positions.stop, request.output_positions.stop)
            request.on_outputs(positions.start, outputs)

    def _verify_draft(
        self, running: RunningSequence, count: int, outputs: list[Floats], draft: list[int]
    ) -> None:
        """Sample from row after row, for as long as the sampled token is the draft token."""
        request, manager = running.request, self._kv_cache_manager
        start, accepted = running.length, 0
        running.length += count
        try:
            for accepted, token in enumerate([*draft, None]):
                if not running.left:  # Otherwise a grammar has forced the next token already.
                    request.output_positions = range(running.length, running.length)
                    row = [rows[accepted : accepted + 1] for rows in outputs]
                    request.on_outputs(running.length - 1, row)
                if request.rewritten or request.suspended or not running.left:
                    break
                if request.tokens[running.length] != token or request.outgrew_short_rope:
                    break
                if manager.needs_state(running):
                    break
                running.length += 1
            request.advance(running.length)
            request.on_drafts_verified(len(draft), accepted)
        finally:
            manager.drop_rejected_drafts(running)
        stops = running.state_save_positions
        if any(start < stop <= running.length for stop in stops):
            manager.cache_prefix(running, state=running.length in stops)

    def _contain_nan(
        self, failed: Mapping[RunningSequence, int], suspect: RunningSequence | None
    ) -> None:
        """Clear NaN from the KV cache, and find out which request made it.

        Masked attention multiplies other sequences' pages by zero, which leaves a NaN as it is. So
        each request that has one runs those tokens again alone, and fails only if it gets one then.
        """
        pages, states = self._runner.kv_cache.scrub(self._runner.pages)
        for running in self._scheduler.sequences:
            if running in failed or self._kv_cache_manager.holds(running, pages, states):
                running.request.isolated_until = running.length + failed.get(running, 0)
                self._kv_cache_manager.discard_failed_step(running)
                if running is suspect:
                    self._abort(running, ComputeError(_NOT_FINITE))
                else:
                    self._scheduler.requeue(running)
        self._kv_cache_manager.prefix_cache.discard(pages, states)

    def _fail(self, sequences: Iterable[RunningSequence], error: BaseException) -> None:
        """End the requests of a step that failed. Those of a cancelled step run again."""
        if not isinstance(error, Cancelled):
            if not isinstance(error, InputError | UnsupportedError):
                self.fault = error
            for running in sequences:
                self._scheduler.finish(running, error)

    def _abort(self, running: RunningSequence, error: BaseException) -> None:
        """End one request. If it chose its own LoRA scales, the model is not at fault."""
        if isinstance(error, ComputeError) and running.request.scales == self._runner.scales:
            self.fault = error
        self._scheduler.finish(running, error)
