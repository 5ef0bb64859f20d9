"""What the runners of language models and of vision encoders share: loading, running, freeing."""

import functools
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from ..errors import ComputeError, InputError, LlamaloomError
from ..ggml.executor import AbortFlag, Executor
from ..ggml.library import Handle
from ..ggml.thread_pool import ThreadPool
from ..ggml.workspace import Workspace
from ..modelfile import ModelFile
from ..remote.link import Link
from ..system.cpu_load import CpuLoad
from .graph.base_compiler import CompiledGraph
from .loading.expert_cache import ExpertCache
from .loading.weights import Weights, reading
from .planning.scheduler import PlannedModel

_inherited: list[ExitStack] = []


class Cancelled(LlamaloomError):
    """A step was ended by the abort flag, and left its sequences unchanged."""


class Runner:
    """Owns a planned model's weights, threads and compute buffers. One thread may use it."""

    def __init__(self, planned: PlannedModel) -> None:
        self.definition, self.machine, self.plan = planned
        self._process = os.getpid() if self.plan.uses_gpus else None
        self.experts: ExpertCache | None = None
        self._gpu_reads_file = any(
            p.mapped and p.device for p in self.plan.weights.placements.values()
        )

    @contextmanager
    def _loading(
        self, file: ModelFile, resources: ExitStack, abort_flag: AbortFlag, beside: "Runner | None"
    ) -> Iterator[dict[object, Handle]]:
        """Start the devices and yield the weights' tensors. The runner takes over `resources`."""
        plan, threads = self.plan.weights, max(self.plan.threads.decode, self.plan.threads.prefill)
        load = functools.partial(
            Weights, products=plan.products, threads=threads, check=self.machine.check
        )
        with resources:
            if beside:
                pool = beside._executor.pool
            else:
                cpu_load = CpuLoad() if self.plan.threads.adaptive else None
                pool = ThreadPool(self.plan.devices[-1], threads, cpu_load)
            executor = Executor(self.plan.devices, abort_flag, pool)
            self._executor: Executor = resources.enter_context(closing(executor))
            self._weights = [load(file, plan.placements, resources)]
            for adapter, placements in zip(self.definition.adapters, plan.adapters, strict=True):
                with ModelFile(adapter.path) as own:
                    self._weights.append(load(own, placements, resources))
            for weights in self._weights if plan.mlock else ():
                weights.lock()
            self.guards = [guard for weights in self._weights for guard in weights.guards]
            tensors: dict[object, Handle] = {
                weight: t for one in self._weights for weight, t in one.tensors.items()
            }
            if plan.products and plan.streams:
                self.experts = ExpertCache(
                    file, plan.placements, resources, products=plan.products, abort_flag=abort_flag
                )
                self.guards += self.experts.guards
                tensors |= self.experts.tensors
            yield tensors
            self.machine.check()
            self._release = weakref.finalize(self, _free, resources.pop_all(), self._process)
        # At exit a daemon thread may still be computing, and the system frees everything anyway.
        self._release.atexit = False

    def _check_loaded(self) -> None:
        if not self._release.alive:
            raise closed()
        if self._process and self._process != os.getpid():
            raise ComputeError(
                "A model on a GPU or a worker does not survive a fork. Load it again."
            )

    def _compute(
        self, compiled: CompiledGraph, workspace: Workspace, inputs: object, *, wait: bool = True
    ) -> None:
        self._executor.wait()
        compiled.graph.fill_inputs(inputs)
        # Writers are held off only within `reading`, so a GPU must be done with the file by then.
        wait = wait or (self._gpu_reads_file and any(g.blocks_writers for g in self.guards))
        with reading(self.guards):
            self._launch(compiled, workspace, wait=wait)

    def _launch(self, compiled: CompiledGraph, workspace: Workspace, *, wait: bool) -> None:
        threads = compiled.graph.threads
        finished = self._executor.compute(compiled.work, workspace, threads=threads, wait=wait)
        if self.experts:
            self.experts.check()
        if not finished:
            raise Cancelled


def closed() -> InputError:
    return InputError("The model is closed. Load it again.")


def _free(resources: ExitStack, process: int | None) -> None:
    if process and process != os.getpid():
        _inherited.append(resources)  # The GPU's memory and the connections are the parent's.
    elif isinstance(threading.current_thread(), Link):
        # The garbage collector runs on any thread, and freeing a worker's memory needs its link.
        threading.Thread(target=resources.close, daemon=True).start()
    else:
        resources.close()
