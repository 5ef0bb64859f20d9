"""The CPU's persistent threads, whose number follows the machine's load."""

import os
import time
import weakref

from ..system.cpu_load import WINDOW_SECONDS, CpuLoad
from .devices import Device
from .library import Handle, ffi, lib

# After a graph, idle threads spin for this many times 131,072 pauses, a few milliseconds each.
# One outlasts the gap between two steps. ggml's 50 would keep other Python threads off the cores.
_POLL = 1
# The pools of this process that are running a graph. `CpuLoad` sees only other processes.
_running: "weakref.WeakSet[ThreadPool]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


class ThreadPool:
    """Threads for CPU backends that take turns. Without a pool, ggml starts some for every graph.

    With a `load`, it has no more threads than there are free CPUs. Those that a graph leaves out
    would spin too, so it is made anew when that number changes.
    """

    def __init__(self, device: Device, most: int, load: CpuLoad | None = None) -> None:
        self._device, self._most, self._load = device, most, load
        self._backends: list[Handle] = []
        self._handle: Handle = ffi.NULL
        self._size = self._process = 0
        self._sharers, self._shared_until = 1, 0.0

    def attach(self, backend: Handle) -> None:
        self._backends.append(backend)
        self._device.function("ggml_backend_cpu_set_threadpool")(backend, self._handle)

    def detach(self, backend: Handle) -> None:
        """The last backend to leave ends the threads."""
        self._backends.remove(backend)
        if not self._backends:
            self._free(self._handle)

    def __enter__(self) -> int:
        """Start a graph, and return how many threads there are for it."""
        size = self._most
        if self._load:
            _running.add(self)
            now = time.monotonic()
            # Another model is between two steps now and then, so it counts for a while.
            if len(_running) >= self._sharers or now > self._shared_until:
                self._sharers, self._shared_until = len(_running), now + WINDOW_SECONDS
            size = max(1, min(size, self._load.free_cpus(now) // self._sharers))
        if size != self._size or self._process != os.getpid():  # A fork keeps no other thread.
            self._start(size)
        return size

    def __exit__(self, *_: object) -> None:
        _running.discard(self)

    def _start(self, size: int) -> None:
        settings = ffi.new("struct ggml_threadpool_params *")
        lib.ggml_threadpool_params_init(settings, size)
        settings.poll = _POLL
        old, self._handle = self._handle, self._device.function("ggml_threadpool_new")(settings)
        for backend in self._backends:
            self._device.function("ggml_backend_cpu_set_threadpool")(backend, self._handle)
        self._free(old)
        self._size, self._process = size, os.getpid()

    def _free(self, handle: Handle) -> None:
        if self._process == os.getpid():
            self._device.function("ggml_threadpool_free")(handle)
