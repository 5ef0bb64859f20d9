"""Takes many records through the steps at once, and hands their outcomes on in order."""

import asyncio
import contextlib
import functools
import json
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from ..engine.model import LoadedModel
from ..errors import ComputeError, InputError, LlamaloomError, warn
from ..hookspecs.cells import Fields
from ..hookspecs.templates import reads_only_blanks
from .definition import Pipeline
from .models import BoundModel
from .records.values import Row, shallow
from .step_model import Answer, Recall, RecordModel

_MIN_WINDOW = 64


class Outcome(NamedTuple):
    """A record's new columns, or its error. With neither, a step filtered the record out."""

    columns: dict[str, Any] | None = None
    error: str | None = None
    cut: int = 0
    """How many of its answers `max_tokens` cut off."""
    answers: Sequence[Answer] = ()
    """Its calls of models, for the cache."""


class Flow:
    """Runs records through a pipeline's steps concurrently, and owns the loaded models."""

    def __init__(
        self, pipeline: Pipeline, digests: Sequence[str] = (), recall: Recall | None = None
    ) -> None:
        """With `recall` and each stage's digest, a model is loaded only once an answer is new."""
        self._pipeline, self._digests, self._recall = pipeline, digests, recall
        self._stack, self._window = contextlib.ExitStack(), _MIN_WINDOW
        self._bound: dict[int, BoundModel] = {}
        self._load_failure: LlamaloomError | None = None
        with contextlib.ExitStack() as stack:
            stack.push(self._stack)
            for name in () if recall else pipeline.specs:
                self._load(name)
            stack.pop_all()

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
                if self._load_failure:
                    raise self._load_failure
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

    def _model(self, index: int) -> BoundModel:
        """The model of the stage at this index. If it cannot be loaded, the whole flow stops."""
        if index not in self._bound and not self._load_failure:
            try:
                self._load(self._pipeline.stages[index].model or "")
            except LlamaloomError as error:
                self._load_failure = error
            except Exception as error:
                self._load_failure = ComputeError(f"A model cannot be loaded: {error!r}")
        if self._load_failure:
            raise self._load_failure
        return self._bound[index]

    def _load(self, name: str) -> None:
        spec = self._pipeline.specs[name]
        model = self._stack.enter_context(contextlib.closing(LoadedModel(*spec.fetch())))
        for index, stage in enumerate(self._pipeline.stages):
            if stage.model != name:
                continue
            if stage.takes_images and model.vision_encoder is None:
                raise InputError(
                    f"{stage.where} has images, and models.{name} has no vision encoder. Use a "
                    "model that sees, or name its mmproj."
                )
            if stage.sampling.get("seed") is not None and not model.runner.batch_invariant:
                warn(
                    f"models.{name} does not run on batch-invariant kernels. Despite the seed, "
                    "rounding may make an answer depend on the records beside it."
                )
            self._bound[index] = BoundModel(model, spec, stage.sampling)
        plan = model.runner.plan
        size = 4 * plan.max_sequences if plan.model.causal else plan.max_batch_tokens // 4
        self._window = max(self._window, size)

    async def _outcome(self, row: Row) -> Outcome:
        models = {
            index: RecordModel(
                functools.partial(self._model, index),
                self._digests[index] if self._recall else "",
                self._recall,
                row.folder if stage.takes_images else None,
            )
            for index, stage in enumerate(self._pipeline.stages)
            if stage.model is not None
        }
        outcome = await self._through_steps(row, models)
        return outcome._replace(
            cut=0 if outcome.columns is None else sum(one.cut for one in models.values()),
            answers=[answer for one in models.values() for answer in one.answers],
        )

    async def _through_steps(self, row: Row, models: dict[int, Any]) -> Outcome:
        if row.fault:
            return Outcome(error=row.fault)
        if taken := [column for column in self._pipeline.columns if column in row.values]:
            return Outcome(error=f"It has a field {taken[0]!r}, and so has a step.")
        columns: dict[str, Any] = {}
        for index, stage in enumerate(self._pipeline.stages):
            model: Any = models.get(index)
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
        return Outcome(columns)


class RecallingFlow(Flow):
    """A flow with no models. It takes each record as far as the earlier answers go."""

    def _model(self, index: int) -> BoundModel:
        raise InputError("The answer is new.")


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
