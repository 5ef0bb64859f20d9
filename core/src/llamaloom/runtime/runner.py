"""Runs batches through a loaded model."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..errors import InputError, LlamaloomError
from ..ggml import buffers
from ..ggml.arena import Arena
from ..ggml.executor import Executor, Workspace
from ..ggml.library import Handle
from ..memory import PAGE_SIZE, Batch, PageTable, Step
from ..modelfile import ModelFile
from .attention import whole_blocks
from .graph import Graph
from .lowering import RULES, lower, settle
from .products import OwnProducts
from .scheduler import Plan
from .tracing import trace
from .weights import Weights

# No rule makes more ggml tensors than this for one operation, or for one layer of a projection.
_MOST_TENSORS_PER_OPERATION = 24
_INTEGERS = (int, np.integer)


class Cancelled(LlamaloomError):
    """A step was ended on request, and left no trace in the sequences."""


@dataclass(frozen=True)
class _Compiled:
    shape: tuple[int, int, int]
    workspace: Workspace
    graph: Graph
    handle: Handle
    logits: Handle | None


class Runner:
    """Owns the weights, the KV pool and the threads. One thread may use it at a time."""

    def __init__(self, file: ModelFile, plan: Plan) -> None:
        self.plan = plan
        self.vocab_size: int = plan.model.config.vocab_size
        slots = whole_blocks(plan.context)
        self.pages = PageTable(slots // PAGE_SIZE)
        self._rules = RULES | plan.attention.rules
        if plan.products:
            self._rules |= OwnProducts(plan.products, plan.placements).rules
        self._compiled: dict[Workspace, _Compiled] = {}
        trace(plan.model, tokens=2, outputs=1)  # A broken forward pass fails before the long part.
        with ExitStack() as resources:
            threads = max(plan.threads, plan.batch_threads)
            self._weights = Weights(
                file, plan.placements, resources, products=plan.products, threads=threads
            )
            if plan.lock:
                self._weights.lock()
            self._stored = self._make_pool(slots, resources)
            self._stored.update(self._weights.tensors.items())
            self._executor = resources.enter_context(
                closing(Executor(plan.device, threads=threads))
            )
            # A step of one token has a graph of its own, which outlasts the next prompt's.
            self._single, self._batched = self._executor.workspace(), self._executor.workspace()
            self._release = weakref.finalize(self, resources.pop_all().close)
        # At exit a daemon thread may still be computing, and the system frees everything anyway.
        self._release.atexit = False

    def run(
        self, batch: Batch, *, cancelled: Callable[[], bool] | None = None
    ) -> NDArray[np.float32]:
        """Add the batch to its sequences, and return a row of logits for each output.

        If it raises, the sequences are as they were.
        """
        if not self._release.alive:
            raise InputError("The model is closed. Load it again.")
        check_tokens(batch.tokens, self.vocab_size)
        step = Step(batch, self.pages)
        try:
            compiled = self._compile(step)
            compiled.graph.fill_inputs(step)
            threads = compiled.graph.threads
            if not self._executor.compute(
                compiled.handle, compiled.workspace, threads=threads, cancelled=cancelled
            ):
                raise Cancelled
            logits = np.empty((len(step.outputs), self.vocab_size), np.float32)
            if compiled.logits is not None:
                buffers.read(compiled.logits, logits)
        except BaseException:
            step.undo(self.pages)
            raise
        return logits

    def close(self) -> None:
        self._release()

    def _make_pool(self, slots: int, resources: ExitStack) -> dict[object, Handle]:
        layers = self.plan.model.layers_of(nn.Attention)
        size = slots * sum(map(self.plan.attention.bytes_per_token, layers))
        buffer = buffers.HostBuffer.anonymous(size, purpose=f"a context of {slots:,} tokens")
        resources.callback(buffer.close)
        buffer.advise("NOHUGEPAGE")  # Or each layer's first token would cost megabytes.
        self._pool = Arena(2 * len(layers))
        memories: dict[object, Handle] = {}
        offset = 0
        for layer in layers:
            memories[layer] = []
            for kind, shape in self.plan.attention.pools(layer, slots):
                memories[layer].append(self._pool.tensor(kind, shape))
                buffer.place(memories[layer][-1], offset)
                offset += kind.nbytes(shape)
        return memories

    def _compile(self, step: Step) -> _Compiled:
        """The graph for this shape of step. The last one is reused for as long as it fits."""
        shape = len(step.tokens), len(step.outputs), self.plan.attention.extent(step)
        workspace = self._single if shape[0] == 1 else self._batched
        if (last := self._compiled.get(workspace)) and last.shape == shape:
            return last
        self._compiled.pop(workspace, None)
        traced = trace(self.plan.model, tokens=shape[0], outputs=shape[1])
        capacity = _MOST_TENSORS_PER_OPERATION * (len(traced.operations) + len(self._stored))
        threads = self.plan.threads if shape[0] == 1 else self.plan.batch_threads
        graph = Graph(capacity, stored=self._stored, extent=shape[2], threads=threads)
        values = lower(graph, traced.operations, self._rules)
        logits = settle(values[traced.logits]) if traced.logits else None
        size = graph.count + 2 * len(self._stored)
        stores = [tensor for store in traced.stores for tensor in values[store]]
        handle = graph.graph(stores, [logits] if logits else [], size=size)
        workspace.allocate(handle, size=size)
        self._compiled[workspace] = _Compiled(shape, workspace, graph, handle, logits)
        return self._compiled[workspace]


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    for index, token in enumerate(tokens):
        if not isinstance(token, _INTEGERS) or not 0 <= token < vocab_size:
            raise InputError(
                f"The token id {token!r:.40} at index {index} is not in the model's vocabulary. "
                f"Use integers from 0 to {vocab_size - 1}, from this model's own tokenizer."
            )
