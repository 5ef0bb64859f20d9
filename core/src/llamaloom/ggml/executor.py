"""Runs graphs on a device, with one lasting pool of threads."""

import os

from ..errors import ComputeError
from .arena import Arena
from .buffers import HostBuffer, out_of_memory
from .devices import Device
from .library import Handle, ffi, lib

# After a graph, idle threads spin for this many times 131,072 pauses, a few milliseconds each.
# One outlasts the gap between two steps. ggml's 50 would keep other Python threads off the cores.
_POLL = 1
_SCHEDULER_BYTES_PER_TENSOR = 24 << 10  # Of address space. Little of it is touched.


class Workspace:
    """The working memory of one graph at a time."""

    def __init__(self, backend: Handle) -> None:
        self.scheduler = ffi.NULL
        self._backend = backend
        self._capacity = 0

    def allocate(self, graph: Handle, *, size: int) -> None:
        """Give a graph of up to `size` tensors its memory. The graph before it becomes unusable."""
        if size > self._capacity:
            self.close()
            capacity = size + size // 4
            # ggml aborts if it cannot have this much, so it is tried first.
            HostBuffer.anonymous(capacity * _SCHEDULER_BYTES_PER_TENSOR, purpose="a graph").close()
            self.scheduler = lib.ggml_backend_sched_new(
                [self._backend], ffi.NULL, 1, capacity, False, False
            )
            self._capacity = capacity
        lib.ggml_backend_sched_reset(self.scheduler)
        # Allocating would grow the memory by itself, but would not survive a failure to do so.
        reserved = lib.ggml_backend_sched_reserve(self.scheduler, graph)
        if not (reserved and lib.ggml_backend_sched_alloc_graph(self.scheduler, graph)):
            raise out_of_memory("the working memory of a batch")

    def close(self) -> None:
        scheduler, self.scheduler, self._capacity = self.scheduler, ffi.NULL, 0
        lib.ggml_backend_sched_free(scheduler)


class Brake:
    """While it is on, a graph ends after its current node. Any thread may set it.

    ggml asks a C function after each node. A Python one would wait for the GIL each time, so the
    flag is a boolean of an empty ggml context, and the function is ggml's getter for it.
    """

    def __init__(self) -> None:
        self._arena = Arena(1)
        self.set(False)

    def set(self, on: bool) -> None:
        lib.ggml_set_no_alloc(self._arena.context, on)

    def callback(self) -> tuple[Handle, Handle]:
        return ffi.cast("ggml_abort_callback", lib.ggml_get_no_alloc), self._arena.context


def spread_over_numa_nodes(device: Device, strategy: str) -> None:
    """This holds for the whole process, and only the first call counts."""
    device.function("ggml_backend_cpu_numa_init")(
        getattr(lib, f"GGML_NUMA_STRATEGY_{strategy.upper()}")
    )


class Executor:
    def __init__(self, device: Device, brake: Brake, *, threads: int) -> None:
        self._backend = lib.ggml_backend_dev_init(device.handle, ffi.NULL)
        if not self._backend:
            raise ComputeError(f"The device {device.name} did not start. See `llamaloom plugins`.")
        self._set_threads = device.function("ggml_backend_set_n_threads")
        self._brake = brake
        device.function("ggml_backend_set_abort_callback")(self._backend, *brake.callback())
        self._device, self._most_threads = device, threads
        self._start_pool()
        self._workspaces: list[Workspace] = []
        self._threads = 0

    def workspace(self) -> Workspace:
        self._workspaces.append(Workspace(self._backend))
        return self._workspaces[-1]

    def compute(self, graph: Handle, workspace: Workspace, *, threads: int) -> bool:
        """Run an allocated graph. Return False if the brake ended it."""
        if self._process != os.getpid():  # A fork keeps no thread but its caller.
            self._start_pool()
        if self._threads != threads:
            self._set_threads(self._backend, threads)
            self._threads = threads
        status = lib.ggml_backend_sched_graph_compute(workspace.scheduler, graph)
        if status not in (lib.GGML_STATUS_SUCCESS, lib.GGML_STATUS_ABORTED):
            raise ComputeError(f"ggml failed to run the model (status {status}). Free some memory.")
        return bool(status == lib.GGML_STATUS_SUCCESS)

    def close(self) -> None:
        for workspace in self._workspaces:
            workspace.close()
        lib.ggml_backend_free(self._backend)
        if self._process == os.getpid():
            self._device.function("ggml_threadpool_free")(self._pool)
        del self._backend, self._pool

    def _start_pool(self) -> None:
        """Without a pool, ggml starts and joins its threads for every graph."""
        settings = ffi.new("struct ggml_threadpool_params *")
        lib.ggml_threadpool_params_init(settings, self._most_threads)
        settings.poll = _POLL
        self._pool = self._device.function("ggml_threadpool_new")(settings)
        self._device.function("ggml_backend_cpu_set_threadpool")(self._backend, self._pool)
        self._process = os.getpid()
