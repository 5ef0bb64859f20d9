"""The model runner, which runs batches through a loaded model."""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..errors import InputError, ModelFileError, UnsupportedError
from ..ggml import buffers
from ..ggml.executor import AbortFlag, Executor, spread_over_numa_nodes
from ..ggml.library import Handle
from ..ggml.workspace import Workspace
from ..memory import Batch, PhysicalPageMap, PreparedBatch
from ..modelfile import ModelFile
from ..modelfile.write_guard import WriteGuard
from .attention.base import BLOCK_PAGES
from .attention.masked import MaskedAttention
from .base_runner import Runner
from .graph.base_compiler import CompiledGraph
from .graph.cache import GraphCache
from .graph.compiler import MOVES, GraphCompiler, GraphKey, PageMoves
from .hidden_states import HiddenStates
from .kv_cache import KVCache, make_page_table
from .loading.weights import reading
from .ops.imatrix import ActivationSums
from .pending_step import PageCopies, PendingStep
from .planning.devices import Machine
from .planning.scheduler import PlannedModel

_INTEGERS = (int, np.integer)
_MAX_GRAPHS = 32


class ModelRunner(Runner):
    """Runs a language model's forward passes, and owns its KV cache and its `machine`.

    A runner `beside` another uses that one's threads.
    """

    def __init__(
        self, file: ModelFile, planned: PlannedModel, *, beside: Runner | None = None
    ) -> None:
        super().__init__(planned)
        plan, cache = self.plan, self.plan.kv_cache
        self.scales = tuple(adapter.scale for adapter in self.definition.adapters)
        """The LoRA scales for a batch that gives none."""
        self.companions = ExitStack()
        """What is closed just before the runner. None of it may refer to the runner."""
        self.companion_guards: list[WriteGuard] = []
        """The guards of the files that the vision encoder and the draft model have mapped."""
        self.vocab_size: int = plan.model.config.vocab_size
        self.batch_invariant = planned.batch_invariant
        self.pages = make_page_table(cache)
        self.hidden_states = HiddenStates(self.pages)
        self.abort_flag = AbortFlag()
        self._page_map = PhysicalPageMap(self.pages, block=BLOCK_PAGES)
        self._compacts = any(
            a.reads_from_start and not a.windowed for a in cache.attentions.values()
        )
        # Such inputs follow from the last step's states, and from the tokens that it led to.
        self._hashes_tokens = bool(self.definition.model.layers_of(nn.NGramEmbedding))
        self.spreads_nan = any(isinstance(a, MaskedAttention) for a in cache.attentions.values())
        """Whether a NaN in one sequence's pages reaches the others. See `KVCache.scrub`."""
        if plan.threads.numa:
            spread_over_numa_nodes(plan.cpu, plan.threads.numa)
        resources = ExitStack()
        resources.callback(self.machine.close)
        abort_flag = AbortFlag() if plan.tensor_parallel else self.abort_flag
        with (
            self.definition.whole(file) as whole,
            self._loading(whole, resources, abort_flag, beside) as weights,
        ):
            synchronize = functools.partial(_synchronize, self._executor, self.machine)
            self.kv_cache = KVCache(
                cache, self._page_map, self.pages, resources, synchronize=synchronize
            )
            resources.callback(self._executor.wait)
            stored = self.kv_cache.tensors | weights
            self._compiler = GraphCompiler(self.definition, plan, stored, self.hidden_states)
            self._prepare_graphs()
            resources.push(self.companions)

    @property
    def asynchronous(self) -> bool:
        """Whether launching a step returns well before its end, as when GPUs have every layer."""
        weights, caches = self.plan.weights, self.plan.kv_cache.devices.values()
        devices = [*(weights.placements[w].device for w in weights.parts.products), *caches]
        return self.plan.uses_gpus and all(device and not device.is_cpu for device in devices)

    def run(self, batch: Batch) -> NDArray[np.float32]:
        """A row of logits for each output. See `forward`."""
        return self.forward(batch, ("logits",))[0]

    def forward(self, batch: Batch, names: tuple[str, ...]) -> list[NDArray[np.float32]]:
        """Run the batch, add it to its sequences, and return the named results' output rows.

        If it raises, the sequences are as they were.
        """
        results = self._empty_results(batch, names, top=False)
        self._step(batch, names, results, top=False)
        return results

    def forward_top_k(self, batch: Batch) -> list[NDArray[Any]]:
        """Like `forward`, for the plan's `top` largest logits, in no order, and their ids."""
        results = self._empty_results(batch, ("logits",), top=True)
        self._step(batch, ("logits",), results, top=True)
        return results

    def keep_hidden_states(self) -> None:
        """From now on fill `hidden_states`, as a model with a draft head always does."""
        self._compiler.gives_hidden_states = True

    def draft(self, batch: Batch, *, first: int = 0) -> list[NDArray[np.float32]]:
        """Run the draft head on tokens that follow their sequences, which stay as they are.

        Return the logits and the hidden state after each sequence's last token. With `first`,
        the logits may end after that many.
        """
        self._check(batch)
        extends = bool(self.plan.kv_cache.draft_layers)
        step = PreparedBatch(self._scaled(batch.to_draft(extends)), self.pages, extends=extends)
        try:
            self._copy_pages(self._place(step))
            key = self._compiler.key_of(step, (), top=False, collect_imatrix=False)
            key = key._replace(draft_logits=first or self.vocab_size)
            self._compute(compiled := self._graphs.ready(key, self._drafting), self._drafting, step)
            results = [_read_rows(tensor, len(step.outputs)) for tensor in compiled.results]
            self.machine.check()
            return results
        finally:
            if extends:
                step.undo(self.pages)

    def prepare(self, batch: Batch, names: tuple[str, ...], *, top: bool) -> PendingStep:
        """Do the part of `forward`, or of `forward_top_k`, that needs no device.

        The step before may still be running, but must be committed. `launch` or `discard` must
        follow before any other use of the KV cache.
        """
        results = self._empty_results(batch, names, top=top)
        step, names = self._extend(batch, names)
        copies: list[PageCopies] = []
        try:
            copies = self._place(step)
            top = top and bool(batch.outputs)
            key = self._compiler.key_of(step, names, top=top, collect_imatrix=False)
            pending = PendingStep(step, self.pages, key, copies, results, ExitStack())
            pending.stage(self._graphs.get(key))
            pending.guards.enter_context(reading(self.guards))
        except BaseException:
            step.undo(self.pages)
            self._copy_pages(copies)
            raise
        return pending

    def launch(self, step: PendingStep) -> None:
        """Start a step once the one before is collected. If this raises, `discard` must follow."""
        if step.copies:
            self._copy_pages(step.copies)
        compiled = self._graphs.ready(step.key, workspace := self._workspace(step.key))
        self._executor.wait()
        # Copying pages may have put the graph out of the cache.
        if compiled is not step.compiled or self._hashes_tokens:
            step.stage(compiled)
        for staged in step.inputs:
            staged.write()
        self._launch(compiled, workspace, wait=False)

    def collect(self, step: PendingStep) -> list[NDArray[Any]]:
        """Wait for a launched step, and return its results. They count once its guards close."""
        self._executor.wait()
        for staged in step.outputs:
            staged.read()
        self._note_hidden_states(step.compiled, step.batch)
        self.machine.check()
        return step.results

    def discard(self, step: PendingStep) -> None:
        """Undo a step that is not committed, whether it was launched or not."""
        step.withdraw_all()
        with suppress(ModelFileError), step.guards:  # The next step will report that.
            self._copy_pages(step.copies)
            self._executor.wait()

    def collect_imatrix(self, batch: Batch) -> tuple[NDArray[np.float32], list[ActivationSums]]:
        """The model's main result, and the imatrix statistics of each of its matrices."""
        if self.plan.tensor_parallel:
            raise UnsupportedError("An imatrix cannot be collected with -sm tensor. Use layer.")
        name = self.plan.signature.result
        result = np.empty((len(batch.outputs), *self.plan.signature.shapes[name]), np.float32)
        return result, self._step(batch, (name,), [result], top=False, collect_imatrix=True)

    def check_usable(self) -> None:
        """Raise if only loading the model again will help. Any thread may ask."""
        self.machine.check(probe=True)
        for guard in (*self.guards, *self.companion_guards):
            guard.check()

    def close(self) -> None:
        self._release()
        self._graphs.clear()

    def _prepare_graphs(self) -> None:
        plan, compiler = self.plan, self._compiler
        # A tensor-parallel group remembers only its latest graph, and must run each it is given.
        capacity = 1 if plan.tensor_parallel else _MAX_GRAPHS
        capacity *= 2 if self.definition.head else 1
        self._graphs = GraphCache(compiler, self._executor, capacity)
        # Decoding one token has its own workspace, so that its graph outlasts a prefill's.
        self._single, self._batched, self._moving, self._drafting = (
            self._executor.workspace(offload=bool(plan.weights.offloaded)) for _ in range(4)
        )
        if plan.uses_gpus:  # Reserve now, so that later allocations cannot starve the model.
            for key in compiler.largest_keys():
                self._workspace(key).reserve(compiler.compile(key).work)

    def _workspace(self, key: GraphKey | None) -> Workspace:
        if key is None:
            return self._moving
        if key.draft_logits:
            return self._drafting
        return self._single if key.tokens == 1 else self._batched

    def _step(
        self,
        batch: Batch,
        names: tuple[str, ...],
        results: list[NDArray[Any]],
        *,
        top: bool,
        collect_imatrix: bool = False,
    ) -> list[ActivationSums]:
        step, names = self._extend(batch, names)
        try:
            if copies := self._place(step):
                self._copy_pages(copies)
            key = self._compiler.key_of(
                step, names, top=top and bool(batch.outputs), collect_imatrix=collect_imatrix
            )
            compiled = self._graphs.ready(key, workspace := self._workspace(key))
            # With nothing to read, the next graph is built while a GPU is still at this one.
            reads = bool(batch.outputs) or collect_imatrix or compiled.hidden is not None
            self._compute(compiled, workspace, step, wait=reads)
            for tensor, result in zip(compiled.results, results, strict=False):
                buffers.read(tensor, result)
            self._note_hidden_states(compiled, step)
            activation_sums = [nodes.read() for nodes in compiled.activation_sums]
            self.machine.check()
        except BaseException:
            step.undo(self.pages)
            raise
        step.commit(self.pages)
        return activation_sums

    def _note_hidden_states(self, compiled: CompiledGraph, step: PreparedBatch) -> None:
        if compiled.hidden is not None:
            rows = step.tokens if self.plan.kv_cache.draft_layers else step.outputs
            self.hidden_states.note(step, _read_rows(compiled.hidden, len(rows)))

    def _empty_results(
        self, batch: Batch, names: tuple[str, ...], *, top: bool
    ) -> list[NDArray[Any]]:
        rows, shapes = len(batch.outputs), self.plan.signature.shapes
        if top:
            return [np.empty((rows, self.plan.gpu_top_k), kind) for kind in (np.float32, np.int32)]
        return [np.empty((rows, *shapes[name]), np.float32) for name in names]

    def _extend(
        self, batch: Batch, names: tuple[str, ...]
    ) -> tuple[PreparedBatch, tuple[str, ...]]:
        """Check a batch and give it KV cells. Return it with the names of the results it has."""
        self._check(batch)
        if self.plan.model.is_encoder_decoder and _is_encoder_batch(batch):
            names = ()
        return PreparedBatch(self._scaled(batch), self.pages), names

    def _scaled(self, batch: Batch) -> Batch:
        if self.scales and batch.scales is None:
            return replace(batch, scales=[self.scales] * len(batch.tokens))
        return batch

    def _place(self, step: PreparedBatch) -> list[PageCopies]:
        """Give a step its physical pages and states. Return the copies that this takes."""
        copies = []
        if self.pages.state_pool:
            step.place_states(self.pages.state_pool)
        if self.pages.windows and (pairs := step.allocate_windows(self.pages.windows)):
            copies.append(PageCopies(pairs, windowed=True))
        if step.copies:
            copies.append(PageCopies([tuple(self._page_map.physical(p)) for p in step.copies]))
        if self._compacts and (swaps := self._page_map.compact(step)):
            copies.append(PageCopies([move for a, b in swaps for move in ((a, b), (b, a))]))
        return copies

    def _copy_pages(self, copies: list[PageCopies]) -> None:
        """Make the copies in order, and take them off the list."""
        while copies:
            pairs, windowed = copies.pop(0)
            self._move(pairs, windowed=windowed)

    def _check(self, batch: Batch) -> None:
        self._check_loaded()
        check_tokens(batch.tokens, self.vocab_size)
        for kind, limit in self.plan.signature.limits.items():
            numbers = getattr(batch, kind) or [0]
            if not 0 <= min(numbers) <= max(numbers) < limit:
                raise InputError(f"The model has {limit} {kind}, and a batch names {max(numbers)}.")

    def _move(self, moves: Sequence[tuple[int, ...]], *, windowed: bool = False) -> None:
        """Copy physical KV pages, each (from, to). The two halves of a swap are adjacent."""
        self._executor.wait()
        for start in range(0, len(moves), MOVES):
            sources, targets = map(list, zip(*moves[start : start + MOVES], strict=True))
            self.kv_cache.move_on_host(sources, targets, windowed=windowed)
            if self._compiler.gpu_attention_layers:
                spare = MOVES - len(sources)
                padded = PageMoves(
                    sources + sources[:1] * spare, targets + targets[:1] * spare, windowed
                )
                compiled = self._graphs.ready(None, self._moving)
                self._compute(compiled, self._moving, padded, wait=False)


def _is_encoder_batch(batch: Batch) -> bool:
    """Whether an encoder-decoder's batch has whole prompts, and not the decoder's tokens."""
    if batch.sources is None or len(batch.sources) != len(batch.tokens) or min(batch.sources) < 1:
        raise UnsupportedError("An encoder-decoder can only generate from a prompt.")
    within = {position < end for position, end in zip(batch.positions, batch.sources, strict=True)}
    rows = batch.rows_by_sequence().values()
    if True in within and (batch.outputs or any(len(r) != batch.sources[r[0]] for r in rows)):
        raise InputError("An encoder-decoder needs whole sources in a batch with no outputs.")
    return True in within


def _read_rows(tensor: Handle, rows: int) -> NDArray[np.float32]:
    buffers.read(tensor, values := np.empty((rows, math.prod(tensor.ne) // rows), np.float32))
    return values


def _synchronize(executor: Executor, machine: Machine) -> None:
    executor.wait()
    machine.check()


def check_tokens(tokens: Sequence[int], vocab_size: int) -> None:
    for index, token in enumerate(tokens):
        if not isinstance(token, _INTEGERS) or not 0 <= token < vocab_size:
            raise InputError(
                f"The token id {token!r:.40} at index {index} is not in the model's vocabulary. "
                f"Use integers from 0 to {vocab_size - 1}, from this model's own tokenizer."
            )
