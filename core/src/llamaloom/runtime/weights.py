"""Loads each weight where the plan places it."""

import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from .. import nn
from ..errors import LlamaloomWarning
from ..ggml import buffers
from ..ggml.arena import Arena, Shape
from ..ggml.buffers import DeviceBuffer, HostBuffer
from ..ggml.library import Handle
from ..ggml.types import F32, TensorType, dequantize
from ..modelfile import ModelFile, TensorInfo


@dataclass(frozen=True)
class Placement:
    """Weights with equal placements, such as tied ones, share their memory."""

    tensor: TensorInfo
    shape: Shape
    mapped: bool
    """Used where it lies in the file. Otherwise it is read into memory of its own."""
    buffer_type: Handle | None
    """The device's buffer type that repacks it."""

    @property
    def type(self) -> TensorType:
        """Vectors are added and multiplied value by value, which ggml does in F32."""
        return self.tensor.type if len(self.shape) > 1 else F32


class Weights:
    """The loaded tensors. They last until `resources` is closed."""

    def __init__(
        self, file: ModelFile, placements: Mapping[nn.Weight, Placement], resources: ExitStack
    ) -> None:
        self._file = file
        self._resources = resources
        self._arenas: list[Arena] = []
        self._loaded: dict[Placement, Handle] = {}
        distinct = list(dict.fromkeys(placements.values()))
        self._map([p for p in distinct if p.mapped])
        self._copy([p for p in distinct if not p.mapped and p.buffer_type is None])
        for buffer_type in {p.buffer_type for p in distinct} - {None}:
            self._repack([p for p in distinct if p.buffer_type == buffer_type], buffer_type)
        self.tensors = {weight: self._loaded[placement] for weight, placement in placements.items()}

    def lock(self) -> None:
        try:
            for tensor in self._loaded.values():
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
            self._loaded[p] = arena.tensor(p.type, p.shape, name=p.tensor.name)
        return arena

    def _map(self, placements: list[Placement]) -> None:
        self._declare(placements)
        mappings = {
            path: self._resources.enter_context(closing(HostBuffer.of_file(self._file.files[path])))
            for path in {p.tensor.path for p in placements}
        }
        for p in placements:
            mappings[p.tensor.path].place(self._loaded[p], p.tensor.offset)
            mappings[p.tensor.path].advise("WILLNEED", p.tensor.offset, p.tensor.nbytes)

    def _copy(self, placements: list[Placement]) -> None:
        self._declare(placements)
        sizes = [p.type.nbytes(p.shape) for p in placements]
        buffer = HostBuffer.anonymous(sum(map(buffers.aligned, sizes)), purpose="the weights")
        self._resources.callback(buffer.close)
        offset = 0
        for p, size in zip(placements, sizes, strict=True):
            buffer.place(self._loaded[p], offset)
            target = buffer.bytes[offset : offset + size]
            if p.type is p.tensor.type:
                self._file.read(p.tensor, into=target)
            else:
                target[:] = dequantize(self._file.read(p.tensor), p.tensor.type).view(np.uint8)
            offset += buffers.aligned(size)

    def _repack(self, placements: list[Placement], buffer_type: Handle) -> None:
        self._resources.callback(DeviceBuffer(self._declare(placements), buffer_type).close)
        # Largest first: the staging copy of a tensor then comes while little else is resident.
        for p in _largest_first(placements):
            buffers.write(self._loaded[p], self._file.read(p.tensor))


def _largest_first(placements: Iterable[Placement]) -> list[Placement]:
    return sorted(placements, key=lambda placement: -placement.tensor.nbytes)
