"""Runs a pipeline's steps on Ray Data, with one engine in each worker.

This process still reads the input and writes the journal and the output. Rows go out in chunks,
through files that only its own node reads.
"""

import itertools
import pickle
import tempfile
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.cluster import ClusterOptions
from ..errors import ComputeError, InputError, LlamaloomError, LlamaloomWarning
from ..remote.ray import connected, share_out
from .checking import fingerprint
from .definition import Pipeline, Recipe
from .flow import Flow, Outcome
from .records.values import Row

_MOST_CHUNK = 128
_MOST_RETRIES = 5


@dataclass(frozen=True)
class Cluster:
    options: ClusterOptions

    def outcomes(
        self, pipeline: Pipeline, identity: str, rows: Iterator[Row], count: int
    ) -> Generator[tuple[Row, Outcome], None, None]:
        with connected(self.options) as ray, tempfile.TemporaryDirectory() as folder:
            share = share_out(ray, self.options)
            size, paths = max(1, min(_MOST_CHUNK, count // (4 * share.workers))), list[Path]()
            while chunk := list(itertools.islice(rows, size)):
                paths.append(path := Path(folder, f"{len(paths):09}"))
                path.write_bytes(pickle.dumps(chunk))
            context = ray.data.DataContext.get_current()
            context.execution_options.preserve_order = True
            context.enable_progress_bars = context.print_on_execution_start = False
            context.target_min_block_size = 1  # Or one worker would get all the small chunks.
            chunks = ray.data.read_binary_files(
                f"local://{folder}", override_num_blocks=len(paths), ray_remote_args={"num_cpus": 0}
            )
            results = chunks.map(
                _Worker,
                fn_constructor_args=(pipeline.recipe, identity, share.cpus),
                compute=ray.data.ActorPoolStrategy(size=share.workers),
                num_cpus=share.cpus,
                num_gpus=share.gpus,
                max_restarts=-1,
                max_task_retries=_MOST_RETRIES,
            )
            answers = results.iter_batches(batch_size=None, prefetch_batches=0)
            packed = (one for batch in answers for one in batch["bytes"])
            for path, answer in zip(paths, packed, strict=True):
                chunk, (line, outcomes, said) = (
                    pickle.loads(path.read_bytes()),
                    pickle.loads(answer),
                )
                for message in said:
                    warnings.warn(message, LlamaloomWarning, stacklevel=1)
                if isinstance(outcomes, str):
                    raise ComputeError(f"On a Ray worker: {outcomes}")
                if line != chunk[0].line:
                    raise ComputeError("Ray Data gave records out of order. Run the job again.")
                yield from zip(chunk, outcomes, strict=True)


class _Worker:
    """It loads with its first chunk, because Ray would retry a failing constructor for long."""

    def __init__(self, recipe: Recipe, identity: str, cpus: int) -> None:
        models = {name: {"n_threads": cpus} | table for name, table in recipe.file.models.items()}
        self._recipe = replace(recipe, file=replace(recipe.file, models=models))
        self._identity = identity
        self._flow: Flow | None = None

    def __call__(self, item: dict[str, Any]) -> dict[str, bytes]:
        rows: list[Row] = pickle.loads(item["bytes"])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", LlamaloomWarning)
            try:
                self._flow = self._flow or self._load()
                outcomes: list[Outcome] | str = [one for _, one in self._flow.outcomes(rows)]
            except LlamaloomError as error:
                outcomes = str(error)
        said = [str(one.message) for one in caught if one.category is LlamaloomWarning]
        return {"bytes": pickle.dumps((rows[0].line, outcomes, said))}

    def _load(self) -> Flow:
        pipeline = Pipeline(self._recipe)
        paths = {name: offer.find() for name, offer in pipeline.offers.items()}
        if fingerprint(pipeline, paths) != self._identity:
            raise InputError("A model or a file differs from the one on this machine. Copy it.")
        return Flow(pipeline)
