"""Runs graphs on a device, with one lasting pool of threads."""

from collections.abc import Callable

from ..errors import ComputeError
from .buffers import out_of_memory
from .devices import Device
from .library import Handle, ffi, lib


class Executor:
    """Holds the working memory of one graph at a time."""

    def __init__(self, device: Device, *, threads: int) -> None:
        self._backend = lib.ggml_backend_dev_init(device.handle, ffi.NULL)
        if not self._backend:
            raise ComputeError(f"The device {device.name} did not start. See `llamaloom plugins`.")
        self._set_threads = device.function("ggml_backend_set_n_threads")
        self._set_abort = device.function("ggml_backend_set_abort_callback")
        self._free_pool = device.function("ggml_threadpool_free")
        # Without a pool, ggml starts and joins its threads for every graph.
        settings = ffi.new("struct ggml_threadpool_params *")
        lib.ggml_threadpool_params_init(settings, threads)
        self._pool = device.function("ggml_threadpool_new")(settings)
        device.function("ggml_backend_cpu_set_threadpool")(self._backend, self._pool)
        self._scheduler = ffi.NULL
        self._capacity = 0

    def allocate(self, graph: Handle, *, size: int) -> None:
        """Give a graph of up to `size` tensors its memory. The graph before it becomes unusable."""
        if size > self._capacity:
            lib.ggml_backend_sched_free(self._scheduler)
            self._capacity = size + size // 4
            self._scheduler = lib.ggml_backend_sched_new(
                [self._backend], ffi.NULL, 1, self._capacity, False, False
            )
        lib.ggml_backend_sched_reset(self._scheduler)
        # Allocating would grow the memory by itself, but would not survive a failure to do so.
        reserved = lib.ggml_backend_sched_reserve(self._scheduler, graph)
        if not (reserved and lib.ggml_backend_sched_alloc_graph(self._scheduler, graph)):
            raise out_of_memory("the working memory of a batch")

    def compute(
        self, graph: Handle, *, threads: int, cancelled: Callable[[], bool] | None = None
    ) -> bool:
        """Run the allocated graph. Return False if `cancelled`, asked after each node, ended it."""
        self._set_threads(self._backend, threads)
        poll = ffi.NULL
        if cancelled is not None:
            poll = ffi.callback("ggml_abort_callback", lambda _: cancelled(), error=True)
        self._set_abort(self._backend, poll, ffi.NULL)
        status = lib.ggml_backend_sched_graph_compute(self._scheduler, graph)
        if status not in (lib.GGML_STATUS_SUCCESS, lib.GGML_STATUS_ABORTED):
            raise ComputeError(f"ggml failed to run the model (status {status}). Free some memory.")
        return bool(status == lib.GGML_STATUS_SUCCESS)

    def close(self) -> None:
        lib.ggml_backend_sched_free(self._scheduler)
        lib.ggml_backend_free(self._backend)
        self._free_pool(self._pool)
        del self._scheduler, self._backend, self._pool
