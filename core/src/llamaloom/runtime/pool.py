"""The memory of all sequences: pages of keys and values, and recurrent states."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from .. import nn
from ..errors import StateError
from ..ggml import buffers
from ..ggml.arena import Arena, Shape
from ..ggml.library import Handle
from ..ggml.types import F32, TensorType, dequantize, quantize
from ..memory import PAGE_SIZE, Prefix
from .attention import BLOCK_PAGES, Bytes, hadamard
from .scheduler import Plan


@dataclass(frozen=True)
class Memory:
    """One sequence's, in a layout that no kernel or setting changes."""

    length: int
    recurrent: bool
    """If so, it is of no use for fewer tokens."""
    key_type: TensorType
    value_type: TensorType
    parts: Sequence[Bytes]
    """Each attention layer's keys and values, a row for each token. Then each F32 state."""


class Pool:
    def __init__(self, plan: Plan) -> None:
        self._attention = plan.attention
        attending = plan.model.layers_of(nn.Attention)
        layouts: dict[nn.Module, list[tuple[TensorType, Shape]]] = {}
        for layer in attending:
            layouts[layer] = plan.attention.pools(layer, plan.slots)
        recurrent = plan.model.layers_of(nn.Recurrent)
        for other in recurrent:
            layouts[other] = [(F32, (1 + plan.states, other.state_size))]

        sizes = [kind.nbytes(shape) for layout in layouts.values() for kind, shape in layout]
        self._buffer = buffers.HostBuffer.anonymous(
            sum(map(buffers.aligned, sizes)), purpose=f"a context of {plan.slots:,} tokens"
        )
        self._buffer.advise("NOHUGEPAGE")  # Or each layer's first token would cost megabytes.
        self._arena = Arena(len(sizes))
        self._offset = 0
        self.tensors: dict[object, Handle] = {}
        self._pages: dict[nn.Attention, list[Bytes]] = {}
        self._states: list[Bytes] = []
        for layer in attending:
            self.tensors[layer], data = zip(*map(self._place, layouts[layer]), strict=True)
            self._pages[layer] = plan.attention.by_page(layer, list(data))
        for other in recurrent:
            self.tensors[other], states = self._place(*layouts[other])
            self._states.append(states.reshape(1 + plan.states, -1))

    def copy(self, pages: Iterable[tuple[int, int]]) -> None:
        for source, target in pages:
            origin, place = divmod(source, BLOCK_PAGES), divmod(target, BLOCK_PAGES)
            for views in self._pages.values():
                for view in views:
                    view[place] = view[origin]

    def read(self, prefix: Prefix) -> Memory:
        attention, parts = self._attention, []
        if prefix.length:
            where = np.divmod(prefix.pages, BLOCK_PAGES)
            for layer, views in self._pages.items():
                both = attention.to_rows(layer, [view[where] for view in views])
                parts += [rows[: prefix.length].reshape(-1) for rows in both]
            parts += [states[prefix.state].copy() for states in self._states]
        types = attention.key_type, attention.value_type
        return Memory(prefix.length, bool(self._states), *types, parts)

    def write(self, prefix: Prefix, memory: Memory) -> None:
        """Fill a prefix that nothing else holds with the start of `memory`."""
        if [part.size for part in memory.parts] != list(
            self._sizes(memory)
        ) or memory.recurrent != bool(self._states):
            raise StateError("The state does not have this model's layers. Make it again.")
        attention, parts = self._attention, iter(memory.parts)
        where = np.divmod(prefix.pages, BLOCK_PAGES)

        def rows(layer: nn.Attention, stored: TensorType, wanted: TensorType) -> Bytes:
            data = next(parts).reshape(memory.length, -1)[: prefix.length]
            if stored is not wanted:
                values = dequantize(data, stored)
                if stored.block != wanted.block:
                    matrix = hadamard(layer.head_size)
                    values = values.reshape(-1, len(matrix)) @ matrix
                data = quantize(values.reshape(len(data), -1), wanted)
            return np.pad(data, ((0, -len(data) % PAGE_SIZE), (0, 0)))

        for layer, views in self._pages.items():
            keys = rows(layer, memory.key_type, attention.key_type)
            values = rows(layer, memory.value_type, attention.value_type)
            for view, pages in zip(views, attention.from_rows(layer, keys, values), strict=True):
                view[where] = pages.reshape(-1, *view.shape[2:])
        for states in self._states:
            states[prefix.state] = next(parts)

    def close(self) -> None:
        self._pages.clear()
        self._states.clear()
        self._buffer.close()

    def _place(self, layout: tuple[TensorType, Shape]) -> tuple[Handle, Bytes]:
        tensor, start, size = self._arena.tensor(*layout), self._offset, layout[0].nbytes(layout[1])
        self._buffer.place(tensor, start)
        self._offset += buffers.aligned(size)
        return tensor, self._buffer.bytes[start : start + size]

    def _sizes(self, memory: Memory) -> Iterator[int]:
        for layer in self._pages:
            for kind in memory.key_type, memory.value_type:
                yield memory.length * kind.nbytes((layer.kv_heads, layer.head_size))
        yield from (states.shape[1] for states in self._states)
