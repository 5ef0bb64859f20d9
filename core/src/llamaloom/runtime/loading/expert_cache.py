"""Streams experts from the file, for a model that is larger than memory.

The matrices of streamed layers are pools of slots. After a router has chosen, one node reads the
experts that are missing, and turns the choices into slots. The usual kernels then multiply by the
pools, so the bits are those of a model in memory.
"""

import functools
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...errors import UnsupportedError
from ...ggml.arena import Arena
from ...ggml.buffers import HostBuffer
from ...ggml.executor import AbortFlag
from ...ggml.library import Handle, ffi
from ...hookspecs.kernels import Products
from ...memory.expert_slots import ExpertSlots
from ...modelfile import ModelFile
from .weights import Placement, Stream, pack_matrix

_READERS = 8  # A disk is quickest with several reads under way.
# A batch that chooses this share of a layer's experts will want nearly all of the next layer's.
_SWEEP = 0.75


@dataclass(eq=False)
class _Pool:
    policy: ExpertSlots
    matrices: list[NDArray[np.uint8]]
    """For each of an expert's matrices, (slots, bytes)."""
    reads: dict[int, Future[None]] = field(default_factory=dict)
    """By slot, those that have not been waited for."""


@dataclass(frozen=True)
class _Layer:
    pool: _Pool
    first: int
    """The policy's number for its first expert."""
    placements: Sequence[Placement]


class ExpertCache:
    """The streamed experts of a model. `tensors` has their pools, and each `Stream`'s function."""

    def __init__(
        self,
        file: ModelFile,
        placements: Mapping[nn.Weight, Placement],
        resources: ExitStack,
        *,
        products: Products,
        abort_flag: AbortFlag,
    ) -> None:
        self._file, self._products = resources.enter_context(file.duplicate()), products
        self.guards = list(self._file.guards.values())
        self.tensors: dict[object, Handle] = {}
        self.bytes_read = 0
        self._abort_flag, self._lock, self._arrived = abort_flag, threading.Lock(), 0
        self._error: BaseException | None = None
        self._readers = functools.cache(lambda _process: ThreadPoolExecutor(_READERS, "experts"))
        streams: dict[Stream, dict[nn.Weight, Placement]] = {}
        for weight, p in placements.items():
            if p.stream:
                streams.setdefault(p.stream, {})[weight] = p
        self._arena, layers = Arena(len(placements)), dict[Stream, _Layer]()
        for number in {stream.pool for stream in streams}:
            layers |= self._pool(
                {s: own for s, own in streams.items() if s.pool == number}, resources
            )
        self._layers = [layers[stream] for stream in streams]
        try:
            self._callbacks = [
                ffi.callback(
                    "ggml_custom_op_t", functools.partial(self._node, n), onerror=self._fail
                )
                for n in range(len(streams))
            ]
        except MemoryError:
            raise UnsupportedError(
                "Experts cannot be streamed: this system forbids the executable memory that it "
                "takes. Use a smaller quantization, or --no-repack --mmap."
            ) from None
        addresses = (int(ffi.cast("uintptr_t", callback)) for callback in self._callbacks)
        self.tensors.update(zip(streams, addresses, strict=True))
        resources.callback(lambda: self._readers(os.getpid()).shutdown(cancel_futures=True))

    def check(self) -> None:
        """Raise what ended the last graph, if it was a failure here."""
        if error := self._error:
            self._error, self._arrived = None, 0
            self._abort_flag.set(False)
            for pool in {layer.pool for layer in self._layers}:
                wait(pool.reads.values())
                pool.reads.clear()
                pool.policy.clear()
            raise error

    def _pool(
        self, streams: Mapping[Stream, Mapping[nn.Weight, Placement]], resources: ExitStack
    ) -> dict[Stream, _Layer]:
        slots = sum(stream.slots for stream in streams)
        first = list(next(iter(streams.values())).values())
        count = first[0].shape[0]
        tensors = [self._arena.tensor(p.type, (slots, *p.stored_shape[1:])) for p in first]
        buffer, arrays = HostBuffer.holding(tensors, purpose="the experts")
        resources.callback(buffer.close)
        buffer.advise("HUGEPAGE")
        buffer.mark_as_weights()
        policy = ExpertSlots(layers=len(streams), count=count, slots=slots)
        pool = _Pool(policy, [array.reshape(slots, -1) for array in arrays])
        resources.callback(pool.matrices.clear)
        for own in streams.values():
            self.tensors.update(zip(own, tensors, strict=True))
        return {
            stream: _Layer(pool, number * count, list(own.values()))
            for number, (stream, own) in enumerate(streams.items())
        }

    def _node(self, number: int, node: Handle, _thread: int, threads: int, _data: Handle) -> None:
        """The first of ggml's threads does the work. The others sleep here, and do not spin."""
        with self._lock:
            self._arrived += 1
            if self._arrived == 1:
                size = node.nb[2]
                chosen, slots = (
                    np.frombuffer(ffi.buffer(t.data, size), np.int32) for t in (node.src[0], node)
                )
                slots[:] = self._fetch(number, chosen)
            if self._arrived == threads:
                self._arrived = 0

    def _fail(self, _kind: object, error: BaseException, _traceback: object) -> None:
        self._error = self._error or error
        self._abort_flag.set(True)

    def _fetch(self, number: int, chosen: NDArray[np.int32]) -> NDArray[np.int32]:
        layer = self._layers[number]
        distinct, places = np.unique(chosen, return_inverse=True)
        layer.pool.policy.use(layer.first + distinct)
        slots = self._request(layer, distinct.tolist(), pinned=set())
        count = layer.placements[0].shape[0]
        if len(slots) >= _SWEEP * count and number + 1 < len(self._layers):
            later = self._layers[number + 1]
            pinned = set(slots) if later.pool is layer.pool else set()
            self._request(later, range(later.placements[0].shape[0]), pinned=pinned)
        for slot in slots:
            if read := layer.pool.reads.pop(slot, None):
                read.result()
        return np.array(slots, np.int32)[places]

    def _request(self, layer: _Layer, experts: Sequence[int], *, pinned: set[int]) -> list[int]:
        """Each expert's slot. Those that are missing are being read."""
        pool = layer.pool
        slots = [pool.policy.slot(layer.first + expert) for expert in experts]
        pinned = (pinned | set(slots)) - {-1}
        for at, expert in enumerate(experts):
            if slots[at] < 0:
                pinned.add(slot := pool.policy.admit(layer.first + expert, pinned))
                if unused := pool.reads.pop(slot, None):
                    wait([unused])
                pool.reads[slot] = self._readers(os.getpid()).submit(
                    self._read, layer, expert, slot
                )
                self.bytes_read += sum(p.tensor.nbytes // p.shape[0] for p in layer.placements)
                slots[at] = slot
        return slots

    def _read(self, layer: _Layer, expert: int, slot: int) -> None:
        # Large requests cost the system half as much as the pieces that packing reads.
        for p in layer.placements:
            size = p.tensor.nbytes // p.shape[0]
            self._file.read_ahead(p.tensor, expert * size, size)
        for p, matrices in zip(layer.placements, layer.pool.matrices, strict=True):
            pack_matrix(self._file, self._products, p, expert, matrices[slot])
