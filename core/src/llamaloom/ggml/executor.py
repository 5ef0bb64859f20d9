"""Runs graphs on some devices and the CPU, with one persistent thread pool."""

import warnings
from collections.abc import Sequence

from ..errors import ComputeError, LlamaloomWarning
from .arena import Arena
from .devices import Device
from .library import Handle, ffi, lib
from .thread_pool import ThreadPool
from .workspace import Work, Workspace

_numa_strategies: list[str] = []


class AbortFlag:
    """A flag that ends a running graph after its next node on the CPU. Any thread may set it.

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
    """Set ggml's NUMA strategy. It holds for the whole process, and only the first call counts."""
    if not _numa_strategies:  # ggml would print a complaint.
        _numa_strategies.append(strategy)
        device.function("ggml_backend_cpu_numa_init")(
            getattr(lib, f"GGML_NUMA_STRATEGY_{strategy.upper()}")
        )
    elif strategy not in _numa_strategies:
        message = f"numa={strategy} has no effect: this process uses {_numa_strategies[0]} already."
        warnings.warn(message, LlamaloomWarning, stacklevel=2)


class Executor:
    """The ggml backends and the thread pool that run graphs.

    `devices` are by preference, and end with the CPU. Two executors that take turns should share
    a pool, since idle threads spin for a while. Without one, there is one thread.
    """

    def __init__(
        self,
        devices: Sequence[Device],
        abort_flag: AbortFlag,
        pool: ThreadPool | None = None,
    ) -> None:
        self._backends: dict[Device, Handle] = {}
        for device in devices:
            if not (backend := lib.ggml_backend_dev_init(device.handle, ffi.NULL)):
                self._free_backends()
                raise ComputeError(
                    f"The device {device.name} did not start. See `llamaloom plugins`."
                )
            self._backends[device] = backend
        self._device, self._backend = devices[-1], self._backends[devices[-1]]
        self._abort_flag = abort_flag
        self._device.function("ggml_backend_set_abort_callback")(
            self._backend, *abort_flag.callback()
        )
        self.pool, self._threads = pool or ThreadPool(self._device, 1), 0
        self.pool.attach(self._backend)
        self._workspaces: list[Workspace] = []
        self._busy = False

    def workspace(self, *, offload: bool = False) -> Workspace:
        self._workspaces.append(Workspace(self._backends, offload=offload))
        return self._workspaces[-1]

    def compute(self, work: Work, workspace: Workspace, *, threads: int, wait: bool = True) -> bool:
        """Run an allocated graph. Return False if the abort flag ended it.

        Without `wait` a GPU may still be at it. Call `wait` before touching any tensor's data.
        """
        with self.pool as available:
            self._set_threads(min(threads, available))
            status = lib.ggml_backend_sched_graph_compute_async(workspace.scheduler, work.graph)
        self._busy = len(self._backends) > 1
        if wait:
            self.wait()
        if status not in (lib.GGML_STATUS_SUCCESS, lib.GGML_STATUS_ABORTED):
            raise ComputeError(f"ggml failed to run the model (status {status}). Free some memory.")
        return bool(status == lib.GGML_STATUS_SUCCESS)

    def wait(self) -> None:
        if self._busy:
            for backend in self._backends.values():
                lib.ggml_backend_synchronize(backend)
            self._busy = False

    def close(self) -> None:
        self.wait()
        for workspace in self._workspaces:
            workspace.close()
        self._free_backends()
        self.pool.detach(self._backend)
        del self._backend

    def _set_threads(self, threads: int) -> None:
        if self._threads != threads:
            for device, backend in self._backends.items():
                if set_threads := device.function("ggml_backend_set_n_threads"):
                    set_threads(backend, threads)
            self._threads = threads

    def _free_backends(self) -> None:
        while self._backends:
            lib.ggml_backend_free(self._backends.popitem()[1])
