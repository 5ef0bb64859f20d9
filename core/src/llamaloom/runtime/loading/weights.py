"""Loads each weight onto the device, and into the layout, that the plan gives it."""

import math
import mmap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...errors import LlamaloomWarning
from ...ggml import buffers
from ...ggml.arena import Arena, Shape
from ...ggml.buffers import DeviceBuffer, HostBuffer
from ...ggml.devices import Device
from ...ggml.library import Handle
from ...ggml.mapped_range import MappedRange
from ...ggml.rpc import PACKABLE
from ...ggml.types import F32, I8, I32, TensorType, dequantize
from ...hookspecs.kernels import Products
from ...modelfile import ModelFile, TensorInfo
from ...modelfile.write_guard import WriteGuard

# Weights are packed in pieces of about this size, which are still in the cache after being read.
_PIECE_BYTES = 1 << 18


@dataclass(frozen=True)
class Stream:
    """A layer whose experts are read from the file as they are chosen. See `ExpertCache`."""

    layer: str
    pool: int
    """Layers with the same number have experts of the same types and shapes, and share slots."""
    slots: int
    """How many it adds to the pool."""


@dataclass(frozen=True)
class Placement:
    """A weight's device and layout. Equal placements, as of tied weights, share their memory."""

    tensor: TensorInfo
    shape: Shape
    device: Device | None = None
    """The GPU that holds it, if the host does not."""
    mapped: bool = False
    """Whether it is memory-mapped from the file, for the CPU or for `device`, and not copied."""
    on_disk: bool = False
    """Whether it is a mapped table that is not read ahead, locked or counted as memory."""
    buffer_type: Handle | None = None
    """The CPU's buffer type that repacks it, or the GPU's that splits it by rows."""
    panel: int = 0
    """If not 0, the backend's own products pack it, in panels of this many rows."""
    expanded: TensorType | None = None
    """The larger and quicker type that those products pack it in, if any."""
    stream: Stream | None = None
    exact: bool = False
    """Whether it is converted to F32."""
    packable: bool = False
    """Whether the RPC worker that holds it may pack it for its own products."""

    @property
    def stored_shape(self) -> Shape:
        if not self.panel:
            return self.shape
        *experts, rows, columns = self.shape
        if self.stream:
            experts = [self.stream.slots]
        if self.expanded:
            columns = self.expanded.nbytes((columns,))
        return (*experts, rows + -rows % self.panel, columns)

    @property
    def nbytes(self) -> int:
        return self.type.nbytes(self.stored_shape)

    @property
    def in_host_memory(self) -> bool:
        """A mapped weight is there even if a GPU computes on it."""
        return (self.mapped or not self.device) and not self.on_disk

    @property
    def by_rows(self) -> bool:
        return bool(self.device and self.buffer_type)

    @property
    def type(self) -> TensorType:
        """Its type to ggml, which takes expanded weights for bytes."""
        return I8 if self.expanded else F32 if self.exact else self.tensor.type

    @property
    def packed_type(self) -> TensorType:
        return self.expanded or self.tensor.type


class Weights:
    """A model's loaded weights, which are freed when `resources` is closed."""

    def __init__(
        self,
        file: ModelFile,
        placements: Mapping[nn.Weight, Placement],
        resources: ExitStack,
        *,
        products: Products | None,
        threads: int,
        check: Callable[[], None],
    ) -> None:
        """`check` raises if a device has failed."""
        self._file, self._check = file, check
        self._resources = resources
        self._arenas: list[Arena] = []
        self._loaded: dict[Placement, Handle] = {}
        placements = {weight: p for weight, p in placements.items() if not p.stream}
        distinct = list(dict.fromkeys(placements.values()))
        self.guards: list[WriteGuard] = []
        """The guards of the mapped files. Compute only within their `reading`."""
        mapped, distinct = [p for p in distinct if p.mapped], [p for p in distinct if not p.mapped]
        # First, because it is here that memory is most likely to run out.
        for device, own in {(p.device, p.buffer_type) for p in distinct if p.device}:
            group = [p for p in distinct if (p.device, p.buffer_type) == (device, own)]
            self._upload(group, own or device.buffer_type())
        distinct = [p for p in distinct if not p.device]
        self._map(mapped)
        self._copy([p for p in distinct if not (p.panel or p.buffer_type)])
        if products:
            self._pack([p for p in distinct if p.panel], products, threads)
        for buffer_type in {p.buffer_type for p in distinct} - {None}:
            self._upload([p for p in distinct if p.buffer_type == buffer_type], buffer_type)
        file.check_unchanged()
        self.tensors = {weight: self._loaded[placement] for weight, placement in placements.items()}

    def lock(self) -> None:
        try:
            for placement, tensor in self._loaded.items():
                if placement.in_host_memory:
                    buffers.lock(tensor)
        except OSError as error:
            warnings.warn(
                f"The weights could not all be locked in memory ({error}). "
                "Raise the limit with `ulimit -l`.",
                LlamaloomWarning,
                stacklevel=2,
            )

    def _declare(self, placements: list[Placement]) -> Arena:
        arena = Arena(len(placements))
        self._arenas.append(arena)
        for p in placements:
            self._loaded[p] = arena.tensor(p.type, p.stored_shape, name=p.tensor.name)
            if p.packable:
                self._loaded[p].flags |= PACKABLE
        return arena

    def _map(self, placements: list[Placement]) -> None:
        self._declare(placements)
        mappings = {
            path: self._resources.enter_context(closing(HostBuffer.of_file(self._file.files[path])))
            for path in {p.tensor.path for p in placements}
        }
        for path in mappings:
            self.guards.append(guard := self._file.guards[path].duplicate())
            self._resources.callback(guard.close)
        for p in placements:
            advice = "RANDOM" if p.on_disk else "WILLNEED"
            mappings[p.tensor.path].advise(advice, p.tensor.offset, p.tensor.nbytes)
            if not p.device:
                mappings[p.tensor.path].mark_as_weights()
                mappings[p.tensor.path].place(self._loaded[p], p.tensor.offset)
        for device, path in dict.fromkeys(
            (p.device, p.tensor.path) for p in placements if p.device
        ):
            for run in _runs(p for p in placements if (p.device, p.tensor.path) == (device, path)):
                weights = [(self._loaded[p], p.tensor.offset) for p in run]
                self._resources.callback(MappedRange(device, mappings[path], weights).close)

    def _allocate(self, placements: list[Placement]) -> list[NDArray[np.uint8]]:
        """Allocate zeroed host memory for each placement."""
        self._declare(placements)
        tensors = [self._loaded[p] for p in placements]
        buffer, targets = HostBuffer.holding(tensors, purpose="the weights")
        self._resources.callback(buffer.close)
        buffer.advise("HUGEPAGE")
        buffer.mark_as_weights()
        return targets

    def _copy(self, placements: list[Placement]) -> None:
        for p, target in zip(placements, self._allocate(placements), strict=True):
            if p.type is p.tensor.type:
                self._file.read(p.tensor, into=target)
            else:
                target[:] = self._read(p)

    def _read(self, p: Placement) -> NDArray[np.uint8]:
        data = self._file.read(p.tensor)
        if p.tensor.type is I32:
            return data.view(np.int32).astype(np.float32).view(np.uint8)
        return data if p.type is p.tensor.type else dequantize(data, p.tensor.type).view(np.uint8)

    def _pack(self, placements: list[Placement], products: Products, threads: int) -> None:
        def pack(p: Placement, target: NDArray[np.uint8]) -> None:
            for expert, matrix in enumerate(target.reshape(math.prod(p.shape[:-2]), -1)):
                pack_matrix(self._file, products, p, expert, matrix)

        targets = self._allocate(placements)
        pool = ThreadPoolExecutor(threads)
        try:
            list(pool.map(pack, placements, targets))
        finally:
            pool.shutdown(cancel_futures=True)

    def _upload(self, placements: list[Placement], buffer_type: Handle) -> None:
        device = placements[0].device
        purpose = f"the weights on {device.name}" if device else "the weights"
        buffer = DeviceBuffer(self._declare(placements), buffer_type, weights=True, purpose=purpose)
        self._resources.callback(buffer.close)
        # Largest first: the staging copy of a tensor then comes while little else is resident.
        for p in sorted(placements, key=lambda p: -p.tensor.nbytes):
            buffers.write(self._loaded[p], self._read(p))
            self._check()


def resident_bytes(placements: Iterable[Placement]) -> int:
    """The host memory that they must have. Mapped weights are read again when evicted."""
    return sum(p.nbytes for p in set(placements) if not (p.device or p.mapped))


def pack_matrix(
    file: ModelFile, products: Products, p: Placement, expert: int, into: NDArray[np.uint8]
) -> None:
    """Read a matrix, or one expert's, into its panels. Rows that pad the last are left alone."""
    *_, rows, columns = p.shape
    row_bytes = p.tensor.type.nbytes((columns,))
    step = p.panel * max(1, _PIECE_BYTES // (p.panel * row_bytes))
    staging = np.empty((step, row_bytes), np.uint8)
    panels = into.reshape(-1, p.packed_type.nbytes((columns,)))
    for row in range(0, rows, step):
        piece, start = staging[: rows - row], (expert * rows + row) * row_bytes
        file.read(p.tensor, into=piece.reshape(-1), start=start)
        products.pack(p.packed_type, piece, panels[row : row + step])


def _runs(placements: Iterable[Placement]) -> list[list[Placement]]:
    """Group the weights that are neighbours in a file. A GPU must not pin what lies between."""
    runs: list[list[Placement]] = []
    end = -math.inf
    for p in sorted(placements, key=lambda p: p.tensor.offset):
        if p.tensor.offset > end + mmap.PAGESIZE:
            runs.append([])
        runs[-1].append(p)
        end = max(end, p.tensor.offset + p.tensor.nbytes)
    return runs


@contextmanager
def reading(guards: Iterable[WriteGuard]) -> Iterator[None]:
    """Within this, mapped weights are those that were loaded, or it raises."""
    with ExitStack() as stack:
        for guard in guards:
            stack.enter_context(guard.reading())
        yield
