"""Runs batches through a loaded model."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError, LlamaloomError
from ..ggml import buffers
from ..ggml.executor import Brake, Executor, Workspace, spread_over_numa_nodes
from ..ggml.library import Handle
from ..memory import PAGE_SIZE, Batch, PageTable, Step
from ..modelfile import ModelFile
from . import recurrent
from .graph import Graph
from .lowering import RULES, lower, settle
from .pool import Pool
from .products import OwnProducts
from .scheduler import Plan
from .tracing import trace
from .weights import Weights

# No rule makes more ggml tensors than this for one operation, one layer of a projection, or one
# rectangle of a recurrent layer.
_MOST_TENSORS_PER_OPERATION = 24
_INTEGERS = (int, np.integer)


class Cancelled(LlamaloomError):
    """The brake ended a step, which left no trace in the sequences."""


class _Shape(NamedTuple):
    """All that a graph depends on."""

    tokens: int
    outputs: int
    names: tuple[str, ...]
    extent: int
    rectangles: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class _Compiled:
    shape: _Shape
    workspace: Workspace
    graph: Graph
    handle: Handle
    results: list[Handle]


class Runner:
    """Owns the weights, the pool and the threads. One thread may use it at a time."""

    def __init__(self, file: ModelFile, plan: Plan) -> None:
        self.plan = plan
        self.vocab_size: int = plan.model.config.vocab_size
        self.pages = PageTable(plan.slots // PAGE_SIZE, states=plan.states)
        self.brake = Brake()
        self._rules = RULES | recurrent.RULES | plan.attention.rules
        if plan.products:
            self._rules |= OwnProducts(plan.products, plan.placements).rules
        self._compiled: dict[Workspace, _Compiled] = {}
        if plan.numa:
            spread_over_numa_nodes(plan.device, plan.numa)
        with ExitStack() as resources:
            threads = max(plan.threads, plan.batch_threads)
            self._weights = Weights(
                file, plan.placements, resources, products=plan.products, threads=threads
            )
            if plan.lock:
                self._weights.lock()
            self.pool = resources.enter_context(closing(Pool(plan)))
            self._stored = self.pool.tensors | self._weights.tensors
            self._executor = resources.enter_context(
                closing(Executor(plan.device, self.brake, threads=threads))
            )
            # A step of one token has a graph of its own, which outlasts the next prompt's.
            self._single, self._batched = self._executor.workspace(), self._executor.workspace()
            self._release = weakref.finalize(self, resources.pop_all().close)
        # At exit a daemon thread may still be computing, and the system frees everything anyway.
        self._release.atexit = False

    def run(self, batch: Batch) -> NDArray[np.float32]:
        """A row of logits for each output. See `read`."""
        return self.read(batch, ("logits",))[0]

    def read(self, batch: Batch, names: tuple[str, ...]) -> list[NDArray[np.float32]]:
        """Add the batch to its sequences, and return the outputs' rows of some surveyed results.

        If it raises, the sequences are as they were.
        """
        if not self._release.alive:
            raise closed()
        check_tokens(batch.tokens, self.vocab_size)
        survey = self.plan.survey
        for kind, limit in survey.limits.items():
            numbers = getattr(batch, kind) or [0]
            if not 0 <= min(numbers) <= max(numbers) < limit:
                raise InputError(f"The model has {limit} {kind}, and a batch names {max(numbers)}.")
        results = [np.empty((len(batch.outputs), *survey.shapes[n]), np.float32) for n in names]
        step = Step(batch, self.pages)
        try:
            self.pool.copy(step.copies)
            compiled = self._compile(step, names)
            compiled.graph.fill_inputs(step)
            threads = compiled.graph.threads
            if not self._executor.compute(compiled.handle, compiled.workspace, threads=threads):
                raise Cancelled
            for tensor, result in zip(compiled.results, results, strict=False):
                buffers.read(tensor, result)
        except BaseException:
            step.undo(self.pages)
            raise
        step.commit(self.pages)
        return results

    def close(self) -> None:
        self._release()

    def _compile(self, step: Step, names: tuple[str, ...]) -> _Compiled:
        """The graph for this shape of step. The last one is reused for as long as it fits."""
        plan, tokens, outputs = self.plan, len(step.tokens), len(step.outputs)
        shape = _Shape(tokens, outputs, names, plan.attention.extent(step), step.rectangles())
        workspace = self._single if tokens == 1 else self._batched
        if (last := self._compiled.get(workspace)) and last.shape == shape:
            return last
        self._compiled.pop(workspace, None)
        traced = trace(plan.model, names, tokens=tokens, outputs=outputs)
        parts = len(traced.operations) + len(traced.stores) * len(shape.rectangles)
        graph = Graph(
            _MOST_TENSORS_PER_OPERATION * (parts + len(self._stored)),
            stored=self._stored,
            extent=shape.extent,
            threads=plan.threads if tokens == 1 else plan.batch_threads,
            rectangles=shape.rectangles,
        )
        values = lower(graph, traced.operations, self._rules)
        results = [settle(values[result]) for result in traced.results]
        size = graph.count + 2 * len(self._stored)
        stores = [tensor for store in traced.stores for tensor in values[store]]
        handle = graph.graph(stores, results, size=size)
        workspace.allocate(handle, size=size)
        self._compiled[workspace] = _Compiled(shape, workspace, graph, handle, results)
        return self._compiled[workspace]


def closed() -> InputError:
    return InputError("The model is closed. Load it again.")


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    for index, token in enumerate(tokens):
        if not isinstance(token, _INTEGERS) or not 0 <= token < vocab_size:
            raise InputError(
                f"The token id {token!r:.40} at index {index} is not in the model's vocabulary. "
                f"Use integers from 0 to {vocab_size - 1}, from this model's own tokenizer."
            )
