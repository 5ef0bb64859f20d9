"""Tensors and graphs, as ggml's RPC protocol describes them."""

import math
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ..ggml.types import TYPES, TensorType

_TENSOR, _COUNT = struct.Struct("<QIQ4I4II64si10QQQQ64si"), struct.Struct("<I")
_SOURCES = 10


@dataclass(slots=True)
class WireTensor:
    """ggml's `rpc_tensor`, with its names. Other tensors are given by their ids, and none is 0."""

    id: int
    type: int
    buffer: int
    ne: Sequence[int]
    """The extents, from the innermost."""
    nb: Sequence[int]
    """The strides in bytes."""
    op: int = 0
    op_params: bytes = b""
    flags: int = 0
    src: Sequence[int] = ()
    view_src: int = 0
    view_offs: int = 0
    data: int = 0
    name: bytes = b""
    use_count: int = 0

    @classmethod
    def unpack(cls, body: bytes, offset: int = 0) -> "WireTensor":
        v = _TENSOR.unpack_from(body, offset)
        return cls(v[0], v[1], v[2], v[3:7], v[7:11], v[11], v[12], v[13], v[14:24], *v[24:])

    @classmethod
    def dense(cls, id: int, kind: TensorType, shape: Sequence[int]) -> "WireTensor":
        """A contiguous tensor with no memory yet. The shape is in numpy's order."""
        ne = (*reversed(shape), 1, 1, 1)[:4]
        return cls(id, kind.id, 0, ne, _strides(kind, ne))

    def pack(self) -> bytes:
        return _TENSOR.pack(
            *(self.id, self.type, self.buffer, *self.ne, *self.nb, self.op, self.op_params),
            *(self.flags, *self.src, *[0] * (_SOURCES - len(self.src))),
            *(self.view_src, self.view_offs, self.data, self.name, self.use_count),
        )

    @property
    def rows(self) -> int:
        return math.prod(self.ne[1:])

    @property
    def row_bytes(self) -> int:
        return TYPES[self.type].nbytes((self.ne[0],))

    @property
    def is_dense(self) -> bool:
        strides = zip(self.ne, self.nb, _strides(TYPES[self.type], self.ne), strict=True)
        return all(extent == 1 or own == dense for extent, own, dense in strides)


def _strides(kind: TensorType, ne: Sequence[int]) -> tuple[int, ...]:
    row = kind.nbytes((ne[0],))
    return kind.block_bytes, row, row * ne[1], row * ne[1] * ne[2]


def unpack_graph(body: bytes) -> tuple[Sequence[int], dict[int, WireTensor]]:
    """From what follows a graph's device and uid: the ids of its nodes, and its tensors by id."""
    [count] = _COUNT.unpack_from(body)
    nodes = struct.unpack_from(f"<{count}Q", body, _COUNT.size)
    places = range(2 * _COUNT.size + 8 * count, len(body), _TENSOR.size)
    return nodes, {one.id: one for one in (WireTensor.unpack(body, at) for at in places)}


def pack_graph(nodes: Sequence[int], tensors: Collection[WireTensor]) -> bytes:
    start = struct.pack(f"<I{len(nodes)}QI", len(nodes), *nodes, len(tensors))
    return b"".join([start, *(tensor.pack() for tensor in tensors)])
