"""Allocates a graph's compute buffers with ggml's scheduler, on the devices that run it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .arena import Arena
from .buffers import HostBuffer, out_of_memory
from .devices import Device
from .library import Handle, ffi, lib

_SCHEDULER_BYTES_PER_TENSOR = 24 << 10  # Of address space. Little of it is touched.


@dataclass(frozen=True)
class Work:
    """A finished ggml graph, ready to be allocated."""

    arena: Arena
    graph: Handle
    size: int
    """The most tensors that the graph has."""
    pins: Sequence[tuple[Handle, Device]] = ()
    """Nodes that must run on a device. ggml places the others by their weights and neighbours."""


class Workspace:
    """A ggml scheduler and its compute buffers, which hold one graph at a time.

    With `offload`, large batches go to a device that asks for them, even for the host's weights.
    """

    def __init__(self, backends: Mapping[Device, Handle], *, offload: bool) -> None:
        self.scheduler = ffi.NULL
        self._backends, self._offload = backends, offload
        self._capacity = 0
        self._knows_reset_flag = False

    def allocate(self, work: Work) -> None:
        """Allocate a graph. The previous one is unusable until it is allocated again."""
        # Allocating would grow the memory by itself, but would not survive a failure to do so.
        self.reserve(work)
        self._pin(work)
        if not lib.ggml_backend_sched_alloc_graph(self.scheduler, work.graph):
            raise self._out_of_memory()

    def reserve(self, work: Work) -> None:
        """Grow to what the graph needs."""
        with self._trial(work):
            if not lib.ggml_backend_sched_reserve(self.scheduler, work.graph):
                self.close()  # ggml would take the memory that it failed to get for granted.
                raise self._out_of_memory()

    def measure(self, work: Work) -> dict[Device, int]:
        """The bytes that `reserve` would take. A workspace either measures or runs, never both."""
        sizes = ffi.new("size_t[]", len(self._backends))
        with self._trial(work):
            # Measuring would forget the pins, unless the scheduler's first field says that it is
            # already reset. Pinning clears that field, and `_trial` has seen it set.
            if self._knows_reset_flag and work.pins and not self._reset_flag()[0]:
                self._reset_flag()[0] = 1
            lib.ggml_backend_sched_reserve_size(self.scheduler, work.graph, sizes)
        return dict(zip(self._backends, sizes, strict=True))

    def close(self) -> None:
        scheduler, self.scheduler, self._capacity = self.scheduler, ffi.NULL, 0
        lib.ggml_backend_sched_free(scheduler)

    @contextlib.contextmanager
    def _trial(self, work: Work) -> Iterator[None]:
        """Splitting a graph points its nodes at copies, which last only until the next split.

        Allocating it points them at memory, which the next graph gets.
        """
        work.arena.rewind()
        if work.size > self._capacity:
            self._start(work.size + work.size // 4)
        lib.ggml_backend_sched_reset(self.scheduler)
        self._knows_reset_flag = self._reset_flag()[0] == 1
        self._pin(work)
        try:
            yield
        finally:
            if len(self._backends) > 1:
                work.arena.rewind()

    def _start(self, capacity: int) -> None:
        self.close()
        # ggml aborts if it cannot have this much, so it is tried first.
        HostBuffer.anonymous(capacity * _SCHEDULER_BYTES_PER_TENSOR, purpose="a graph").close()
        *others, cpu = self._backends
        # Copies to and from a GPU are quicker in memory that its driver has pinned.
        pinned = (lib.ggml_backend_dev_host_buffer_type(device.handle) for device in others)
        types = [device.buffer_type() for device in others]
        types.append(next(filter(None, pinned), cpu.buffer_type()))
        self.scheduler = lib.ggml_backend_sched_new(
            list(self._backends.values()), types, len(types), capacity, False, self._offload
        )
        self._capacity = capacity

    def _reset_flag(self) -> Handle:
        return ffi.cast("uint8_t *", self.scheduler)

    def _pin(self, work: Work) -> None:
        for node, device in work.pins:
            lib.ggml_backend_sched_set_tensor_backend(self.scheduler, node, self._backends[device])

    def _out_of_memory(self) -> Exception:
        names = " or ".join(device.name for device in self._backends)
        return out_of_memory(f"the compute buffers of a batch on {names}")
