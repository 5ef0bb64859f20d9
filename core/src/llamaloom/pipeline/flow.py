"""Takes many records through the steps at once, and hands their outcomes on in order."""

import asyncio
import contextlib
import json
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..engine.model import LoadedModel
from ..errors import ComputeError, InputError, LlamaloomError, warn
from ..hookspecs.cells import Fields
from ..hookspecs.templates import reads_only_blanks
from .definition import Pipeline, Stage
from .models import BoundModel, cut_answers
from .records.values import Row, shallow

_MIN_WINDOW = 64


class Outcome(NamedTuple):
    """A record's new columns, or its error. With neither, a step filtered the record out."""

    columns: dict[str, Any] | None = None
    error: str | None = None
    cut: int = 0
    """How many of its answers `max_tokens` cut off."""


class Flow:
    """Runs records through a pipeline's steps concurrently, and owns the loaded models."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._columns = pipeline.columns
        with contextlib.ExitStack() as stack:
            models = {
                name: stack.enter_context(contextlib.closing(LoadedModel(*spec.fetch())))
                for name, spec in pipeline.specs.items()
            }
            self._stages: list[tuple[Stage, Any]] = [
                (s, s.model and BoundModel(models[s.model], pipeline.specs[s.model], s.sampling))
                for s in pipeline.stages
            ]
            self._stack = stack.pop_all()
        runners = {name: model.runner for name, model in models.items()}
        for stage in pipeline.stages:
            seeded = stage.sampling.get("seed") is not None
            if seeded and not runners[stage.model or ""].batch_invariant:
                warn(
                    f"models.{stage.model} does not run on batch-invariant kernels. Despite the "
                    "seed, rounding may make an answer depend on the records beside it."
                )
        plans = (runner.plan for runner in runners.values())
        sizes = (
            4 * plan.max_sequences if plan.model.causal else plan.max_batch_tokens // 4
            for plan in plans
        )
        self._window = max([_MIN_WINDOW, *sizes])

    def outcomes(
        self, rows: Iterable[Row], *, live: bool = False
    ) -> Generator[tuple[Row, Outcome], None, None]:
        """Yield each row's outcome in order. No outcome waits for the next of `live` rows."""
        loop, source = asyncio.new_event_loop(), iter(rows)
        pending: deque[tuple[Row, asyncio.Task[Outcome]]] = deque()
        arriving: asyncio.Future[Row | None] | None = None
        ask, ended = _reader(source) if live else None, False
        try:
            while pending or not ended:
                while not ended and len(pending) < self._window:
                    if ask:
                        arriving = arriving or asyncio.wrap_future(ask(), loop=loop)
                        if not arriving.done():
                            break
                    row, arriving = arriving.result() if arriving else next(source, None), None
                    if not (ended := row is None):
                        assert row is not None
                        pending.append((row, loop.create_task(self._outcome(row))))
                awaited = [one for one in (pending[0][1] if pending else None, arriving) if one]
                if awaited:
                    loop.run_until_complete(asyncio.wait(awaited, return_when="FIRST_COMPLETED"))
                while pending and pending[0][1].done():
                    row, task = pending.popleft()
                    yield row, task.result()
        finally:
            for left in (tasks := asyncio.all_tasks(loop) | {task for _, task in pending}):
                left.cancel()
            if tasks:
                loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
            loop.run_until_complete(loop.shutdown_asyncgens())
            loop.close()

    def close(self) -> None:
        self._stack.close()

    async def _outcome(self, row: Row) -> Outcome:
        if row.fault:
            return Outcome(error=row.fault)
        if taken := [column for column in self._columns if column in row.values]:
            return Outcome(error=f"It has a field {taken[0]!r}, and so has a step.")
        columns: dict[str, Any] = {}
        cut: list[str] = []
        cut_answers.set(cut)
        for stage, model in self._stages:
            try:
                record = Fields(row.values | columns, row.notations)
                if model and reads_only_blanks((one for _, one in stage.jinja()), record):
                    raise InputError("Every field that it reads is blank.")
                if (result := await stage.step.run(record, model)) is None:
                    return Outcome()
                if sorted(result) != sorted(own := stage.step.columns()):
                    raise TypeError(f"it gave the columns {list(result)}, and declares {own}")
                # As the journal would give them back.
                text = json.dumps({column: result[column] for column in own}, allow_nan=False)
                columns |= shallow(json.loads(text), text)
            except (ComputeError, MemoryError):
                raise
            except LlamaloomError as error:
                return Outcome(error=f"{stage.step.name}: {error}")
            except Exception as error:
                return Outcome(error=f"{stage.step.name}: {type(error).__name__}: {error}")
        return Outcome(columns, cut=len(cut))


def _reader(rows: Iterator[Row]) -> Callable[[], Future[Row | None]]:
    """On a thread that the process does not wait for, since a read cannot be interrupted."""
    asked: queue.SimpleQueue[Future[Row | None]] = queue.SimpleQueue()

    def read() -> None:
        while (future := asked.get()).set_running_or_notify_cancel():
            try:
                future.set_result(next(rows, None))
            except BaseException as error:
                future.set_exception(error)

    def ask() -> Future[Row | None]:
        asked.put(future := Future[Row | None]())
        return future

    threading.Thread(target=read, name="llamaloom-input", daemon=True).start()
    return ask
