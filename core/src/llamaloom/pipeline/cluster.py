"""Runs a pipeline's steps on Ray Data, with one engine in each worker.

This process still reads the input and writes the journal and the output. The dataset holds only
the numbers of chunks of rows, so that no other node needs this one's files.
"""

import contextlib
import itertools
import pickle
import tempfile
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..config.cluster import ClusterOptions
from ..errors import ComputeError, InputError, LlamaloomError, LlamaloomWarning, warn
from ..remote.ray import Share, connected, share_out
from .checking import check_models
from .definition import Definition, Pipeline
from .flow import Flow, Outcome, RecallingFlow
from .identity import JobIdentity, identify
from .records.values import Row
from .step_model import Answer, Recall

_MAX_CHUNK = 128
_MAX_RETRIES = 5

Chunk = list[tuple[Row, Sequence[Answer]]]
"""Rows, each with the answers that earlier runs have for it."""


def outcomes_on_ray(
    options: ClusterOptions,
    pipeline: Pipeline,
    identity: JobIdentity,
    rows: Iterator[Row],
    count: int,
    recall: Recall | None,
) -> Generator[tuple[Row, Outcome], None, None]:
    """Like `Flow.outcomes`, for `count` rows on a Ray cluster."""
    with connected(options) as ray, tempfile.TemporaryDirectory() as folder:
        share, spool, total = share_out(ray, options), _Spool(folder), 0
        size = max(1, min(_MAX_CHUNK, count // (4 * share.workers)))
        known = RecallingFlow(pipeline, identity.stages, recall or (lambda _: None))
        with contextlib.closing(known.outcomes(rows)) as pairs:
            while chunk := [(row, one.answers) for row, one in itertools.islice(pairs, size)]:
                spool.write(total, chunk)
                total += 1
        arguments = pipeline.definition, identity, share.cpus, _served_here(ray, folder)
        packed = _mapped(ray, share, total, arguments)
        for number, answer in zip(range(total), packed, strict=True):
            answered, outcomes, said = pickle.loads(answer)
            for message in said:
                warn(message)
            if isinstance(outcomes, str):
                raise ComputeError(f"On a Ray worker: {outcomes}")
            if answered != number:
                raise ComputeError("Ray Data gave records out of order. Run the job again.")
            yield from zip((row for row, _ in spool.read(number)), outcomes, strict=True)


def _served_here(ray: Any, folder: str) -> Any:
    node = ray.get_runtime_context().get_node_id()
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    actor = ray.remote(num_cpus=0, scheduling_strategy=here, max_restarts=-1, max_task_retries=-1)
    return actor(_Spool).remote(folder)


def _mapped(ray: Any, share: Share, total: int, arguments: tuple[Any, ...]) -> Iterator[bytes]:
    """What a `_Worker` makes of each chunk, in order."""
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    results = ray.data.from_items(list(range(total)), override_num_blocks=total).map(
        _Worker,
        fn_constructor_args=arguments,
        compute=ray.data.ActorPoolStrategy(size=share.workers),
        num_cpus=share.cpus,
        num_gpus=share.gpus,
    )
    for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
        yield from batch["bytes"]


class _Spool:
    """The chunks, as files. Workers ask an actor on this node for them."""

    def __init__(self, folder: str) -> None:
        self._folder, self._lent = Path(folder), Counter[int]()

    def write(self, number: int, rows: Chunk) -> None:
        (self._folder / str(number)).write_bytes(pickle.dumps(rows))

    def read(self, number: int) -> Chunk:
        rows: Chunk = pickle.loads((self._folder / str(number)).read_bytes())
        return rows

    def lend(self, number: int) -> Chunk | str:
        """Ray Data tries a chunk for ever, even if it kills each worker that takes it."""
        self._lent[number] += 1
        if self._lent[number] <= 1 + _MAX_RETRIES:
            return self.read(number)
        return f"Workers keep dying on the records from {self.read(number)[0][0].place} on."


class _Worker:
    """A Ray actor with an engine. It loads lazily, since Ray retries a failing constructor."""

    def __init__(
        self, definition: Definition, identity: JobIdentity, cpus: int, spool: Any
    ) -> None:
        models = {
            name: {"n_threads": cpus} | table for name, table in definition.file.models.items()
        }
        self._definition = replace(definition, file=replace(definition.file, models=models))
        self._identity, self._spool = identity, spool
        self._flow: Flow | None = None
        self._known: dict[str, deque[str | None]] = {}

    def __call__(self, item: dict[str, Any]) -> dict[str, bytes]:
        import ray

        rows = ray.get(self._spool.lend.remote(number := int(item["item"])))
        if isinstance(rows, str):
            return {"bytes": pickle.dumps((number, rows, []))}
        self._known = defaultdict(deque)
        for answer in (one for _, answers in rows for one in answers):
            self._known[answer.key].append(answer.json)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", LlamaloomWarning)
            try:
                self._flow = self._flow or self._load()
                pairs = self._flow.outcomes(row for row, _ in rows)
                outcomes: list[Outcome] | str = [one for _, one in pairs]
            except LlamaloomError as error:
                outcomes = str(error)
        said = [str(one.message) for one in caught if one.category is LlamaloomWarning]
        return {"bytes": pickle.dumps((number, outcomes, said))}

    def _load(self) -> Flow:
        pipeline = Pipeline(self._definition)
        paths = {name: spec.find() for name, spec in pipeline.specs.items()}
        check_models(pipeline, paths)
        if identify(pipeline, paths) != self._identity:
            raise InputError("A model or a file differs from the one on this machine. Copy it.")
        return Flow(pipeline, self._identity.stages, self._recall)

    def _recall(self, key: str) -> str | None:
        return self._known[key].popleft() if self._known[key] else None
