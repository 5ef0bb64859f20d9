"""The KV cache's storage: pages of keys and values, and recurrent states, of all sequences."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..errors import StateError
from ..ggml import buffers
from ..ggml.arena import Arena
from ..ggml.devices import Device
from ..ggml.library import Handle
from ..ggml.types import TensorType, dequantize, quantize
from ..memory import (
    PAGE_SIZE,
    PageTable,
    PhysicalPageMap,
    Prefix,
    SlidingWindowPool,
    StatePool,
    Transfer,
)
from .attention.base import BLOCK, BLOCK_PAGES, Bytes, Stored, hadamard, stored, whole_blocks
from .planning.plan import KVCachePlan

_SCRUBBED_PAGES = 256  # At a time.
_OTHER_LAYERS = "The state does not have this model's layers. Make it again."
_SwappedPage = dict[nn.Attention, list[Bytes]]  # Each sliding window layer's views of one page.
_SwappedState = list[Bytes]  # Each recurrent layer's row.


def make_page_table(plan: KVCachePlan) -> PageTable:
    table = PageTable(plan.cells // PAGE_SIZE, states=plan.states + plan.swap_states)
    if plan.swap_states:
        table.state_pool = StatePool(table, plan.states)
    if plan.window:
        pages = plan.window_cells // PAGE_SIZE
        table.windows = SlidingWindowPool(table, plan.window, pages, swap_pages=plan.swap_pages)
    return table


@dataclass(frozen=True)
class KVSnapshot:
    """A copy of one sequence's KV cache, in a layout that no kernel or setting changes."""

    length: int
    recurrent: bool
    """If so, it cannot be cut to fewer tokens."""
    key_type: TensorType
    value_type: TensorType
    parts: Sequence[Bytes]
    """Each attention layer's keys and values, a row for each token. Then each F32 state.

    A sliding window layer omits the pages that lie wholly before the model's largest window.
    A latent layer omits its values.
    """
    latent_values: bool = False
    """If so, a latent layer is stored as any other is, with its values."""
    draft_parts: Sequence[Bytes] = ()
    """The keys and values of a draft head's layers. A model with no such head ignores them."""

    def stored(self, layer: nn.Attention) -> list[Stored]:
        """What its parts hold of a layer."""
        latent = layer.latent and not self.latent_values
        return stored(layer, self.key_type, self.value_type, latent=latent)


@dataclass(frozen=True)
class _Tensor:
    """A tensor of the KV cache, as pieces of equal size: blocks of cells, or recurrent states."""

    handle: Handle
    piece_bytes: int
    data: Bytes | None
    """(pieces, bytes), if it is on the host."""

    def download(self, pieces: NDArray[np.intp]) -> Bytes:
        """Copy pieces into new host memory."""
        if self.data is not None:
            return self.data[pieces]
        copy = np.empty((len(pieces), self.piece_bytes), np.uint8)
        for run, offset in self._runs(pieces):
            buffers.read_part(self.handle, copy[run], offset)
        return copy

    def upload(self, pieces: NDArray[np.intp], data: Bytes) -> None:
        if self.data is not None:
            self.data[pieces] = data
            return
        for run, offset in self._runs(pieces):
            buffers.write_part(self.handle, data[run], offset)

    def _runs(self, pieces: NDArray[np.intp]) -> Iterator[tuple[slice, int]]:
        starts = [0, *np.flatnonzero(np.diff(pieces) != 1) + 1]
        for start, stop in zip(starts, [*starts[1:], len(pieces)], strict=True):
            yield slice(start, stop), int(pieces[start]) * self.piece_bytes


class KVCache:
    """The KV cache's tensors, freed with `resources`.

    `synchronize` waits for the devices, and raises if one has failed.
    """

    def __init__(
        self,
        plan: KVCachePlan,
        page_map: PhysicalPageMap,
        table: PageTable,
        resources: ExitStack,
        *,
        synchronize: Callable[[], None],
    ) -> None:
        self._plan, self._page_map, self._synchronize = plan, page_map, synchronize
        self._windows, self._state_pool = table.windows, table.state_pool
        self._arenas: list[Arena] = []
        self._tensors: dict[nn.Module, list[_Tensor]] = {layer: [] for layer in plan.tensors}
        self._views: dict[nn.Attention, list[Bytes]] = {}  # Of the layers on the host, by page.
        for device in dict.fromkeys(plan.devices.values()):
            self._allocate(device, resources)
        resources.callback(self._tensors.clear)
        resources.callback(self._views.clear)
        self.tensors: dict[object, Handle] = {}
        for layer, own in self._tensors.items():
            handles = [tensor.handle for tensor in own]
            self.tensors[layer] = handles if layer in plan.attentions else handles[0]
        for layer, attention in plan.attentions.items():
            if data := [t.data for t in self._tensors[layer] if t.data is not None]:
                self._views[layer] = attention.by_page(layer, data)
        self._recurrent = [layer for layer in plan.tensors if layer not in plan.attentions]
        for pool, transfer in (
            (self._windows, Transfer(self._download_windows, self._upload_windows)),
            (self._state_pool, Transfer(self._download_states, self._upload_states)),
        ):
            if pool:
                pool.transfer = transfer
                resources.callback(pool.swapped.clear)

    def move_on_host(
        self, sources: Sequence[int], targets: Sequence[int], *, windowed: bool
    ) -> None:
        """Copy physical pages, all at once. A graph does the same on GPUs."""
        origin, place = np.divmod(sources, BLOCK_PAGES), np.divmod(targets, BLOCK_PAGES)
        for layer, views in self._views.items():
            for view in views if self._plan.attentions[layer].windowed == windowed else ():
                view[place] = view[origin]

    @property
    def windowed_parts(self) -> tuple[bool, ...]:
        """Whether each attention part of a snapshot is in the sliding window pool."""
        attentions = self._plan.attentions.items()
        return tuple(own.windowed for layer, own in attentions for _ in own.stored(layer))

    def read(self, prefix: Prefix) -> KVSnapshot:
        self._synchronize()
        plan, parts, drafts = self._plan, list[Bytes](), list[Bytes]()
        if prefix.length:
            if self._windows:
                self._windows.fetch(prefix.pages[self._windows.first_page(prefix.length) :])
            for layer in plan.attentions:
                pages = prefix.pages[self._pages_before_window(layer, prefix.length) :]
                rows = self._read_rows(layer, pages, self._rows(layer, prefix.length))
                own = drafts if layer in plan.draft_layers else parts
                own += [part.reshape(-1) for part in rows]
            parts += self.read_state(prefix.state)
        self._synchronize()
        types = plan.attention.key_type, plan.attention.value_type
        whole = self._needs_whole_length(prefix.length)
        return KVSnapshot(prefix.length, whole, *types, parts, draft_parts=drafts)

    def write(self, prefix: Prefix, snapshot: KVSnapshot) -> None:
        """Restore the start of a snapshot into pages that nothing else holds."""
        found = [part.size for part in snapshot.parts], snapshot.recurrent
        sizes = [*self._sizes(snapshot, drafts=False), *self._state_sizes()]
        if found != (sizes, self._needs_whole_length(snapshot.length)):
            raise StateError(_OTHER_LAYERS)
        self._synchronize()
        parts, drafts = iter(snapshot.parts), iter(snapshot.draft_parts)
        sizes = list(self._sizes(snapshot, drafts=True))
        has_drafts = sizes == [part.size for part in snapshot.draft_parts]

        for layer, attention in self._plan.attentions.items():
            count, held = self._rows(layer, snapshot.length), snapshot.stored(layer)
            own = parts
            if layer in self._plan.draft_layers:
                # Without its own, a head gets zeros. The pages may hold another user's text.
                held = held if has_drafts else attention.stored(layer)
                widths = [part.type.nbytes((layer.kv_heads, part.size)) for part in held]
                own = (
                    drafts if has_drafts else iter([np.zeros(count * n, np.uint8) for n in widths])
                )
            given = [next(own).reshape(count, -1)[: prefix.length] for _ in held]
            # A latent layer has no use for the values that a snapshot may have.
            rows = list(map(_converted, given, held, attention.stored(layer)))
            pages = prefix.pages[self._pages_before_window(layer, prefix.length) :]
            self._write_rows(layer, pages, rows)
        self.write_state(prefix.state, list(parts))

    def read_pages(self, pages: Sequence[int], tokens: int, *, windowed: bool) -> list[Bytes]:
        """Copy the first tokens of some pages, in the layers of one pool: a row for each token."""
        self._synchronize()
        layers = self._layers(windowed=windowed)
        parts = [part for layer in layers for part in self._read_rows(layer, pages, tokens)]
        self._synchronize()
        return parts

    def write_pages(self, pages: Sequence[int], parts: Sequence[Bytes], *, windowed: bool) -> None:
        """The reverse of `read_pages`, into pages that nothing else holds."""
        held = {
            one: self._plan.attentions[one].stored(one) for one in self._layers(windowed=windowed)
        }
        widths = [s.type.nbytes((one.kv_heads, s.size)) for one, own in held.items() for s in own]
        if [part.shape[1] for part in parts] != widths:
            raise StateError(_OTHER_LAYERS)
        self._synchronize()
        remaining = iter(parts)
        for layer, own in held.items():
            self._write_rows(layer, pages, [next(remaining) for _ in own])
        self._synchronize()

    def read_state(self, state: int) -> list[Bytes]:
        """Copy a recurrent state: a row of each recurrent layer."""
        if not (pool := self._state_pool):
            return self._download_states([state])[0]
        copy: _SwappedState | None = pool.swapped.get(state)
        return copy or self._download_states(pool.physical([state]))[0]

    def write_state(self, state: int, parts: list[Bytes]) -> None:
        """The reverse of `read_state`, into a new state."""
        if [part.size for part in parts] != self._state_sizes():
            raise StateError(_OTHER_LAYERS)
        rows = [state]
        if self._state_pool:
            self._state_pool.place([], rows)
            rows = self._state_pool.physical(rows)
        self._upload_states(rows, [parts])

    def scrub(self, table: PageTable) -> tuple[set[int], set[int]]:
        """Zero the pages that hold NaN or infinity. Return them, and the states that hold any."""
        self._synchronize()
        pages, states = set[int](), set[int]()
        for layer, attention in self._plan.attentions.items():
            windows = self._windows if attention.windowed else None
            used = whole_blocks((windows or table).allocator.peak * PAGE_SIZE) // PAGE_SIZE
            for start in range(0, used, _SCRUBBED_PAGES):
                physical = self._scrub(layer, range(start, min(start + _SCRUBBED_PAGES, used)))
                pages |= (windows or self._page_map).logical(physical)
        pool = self._state_pool
        rows = np.arange((pool.allocator if pool else table.states).peak)
        for other in self._recurrent:
            data = self._tensors[other][0].download(rows)
            states.update(rows[~np.isfinite(data.view(np.float32)).all(axis=1)].tolist())
        if pool:
            states = pool.logical(states)
            for state, copy in pool.swapped.items():
                if not all(np.isfinite(row.view(np.float32)).all() for row in copy):
                    states.add(state)
        self._synchronize()
        return pages | self._scrub_swapped_pages(), states

    def _scrub(self, layer: nn.Attention, physical: range) -> set[int]:
        with self._physical_pages(layer, physical, writes=False) as (views, where):
            finite = self._finite(layer, [view[where] for view in views])
        if damaged := list(itertools.compress(physical, ~finite)):
            with self._physical_pages(layer, damaged, writes=True) as (views, where):
                for view in views:
                    view[where] = 0
        return set(damaged)

    def _scrub_swapped_pages(self) -> set[int]:
        damaged = set()
        for page, copy in self._windows.swapped.items() if self._windows else ():
            for layer, views in copy.items():
                if not self._finite(layer, [view[None] for view in views]).all():
                    damaged.add(page)
                    copy[layer] = list(map(np.zeros_like, views))
        return damaged

    def _finite(self, layer: nn.Attention, pages: list[Bytes]) -> NDArray[np.bool_]:
        """Whether each page is free of NaN and infinity, given the pages of each view."""
        attention, finite = self._plan.attentions[layer], np.ones(len(pages[0]), np.bool_)
        both = attention.to_rows(layer, pages)
        for rows, part in zip(both, attention.stored(layer), strict=True):
            finite &= np.isfinite(dequantize(rows, part.type)).reshape(len(finite), -1).all(axis=1)
        return finite

    def _layers(self, *, windowed: bool) -> list[nn.Attention]:
        return [layer for layer, own in self._plan.attentions.items() if own.windowed == windowed]

    def _read_rows(self, layer: nn.Attention, pages: Sequence[int], count: int) -> list[Bytes]:
        with self._pages(layer, pages, writes=False) as (views, where):
            both = self._plan.attentions[layer].to_rows(layer, [view[where] for view in views])
        return [np.ascontiguousarray(rows[:count]) for rows in both]

    def _write_rows(self, layer: nn.Attention, pages: Sequence[int], parts: list[Bytes]) -> None:
        padded = [np.pad(rows, ((0, -len(rows) % PAGE_SIZE), (0, 0))) for rows in parts]
        laid_out = self._plan.attentions[layer].from_rows(layer, padded)
        with self._pages(layer, pages, writes=True) as (views, where):
            for view, new in zip(views, laid_out, strict=True):
                view[where] = new.reshape(-1, *view.shape[2:])

    def _download_states(self, rows: Sequence[int]) -> list[_SwappedState]:
        self._synchronize()
        tensors = [self._tensors[layer][0] for layer in self._recurrent]
        copies = [[tensor.download(np.array([row]))[0] for tensor in tensors] for row in rows]
        self._synchronize()
        return copies

    def _upload_states(self, rows: Sequence[int], copies: Sequence[_SwappedState]) -> None:
        self._synchronize()
        for row, copy in zip(rows, copies, strict=True):
            for layer, data in zip(self._recurrent, copy, strict=True):
                self._tensors[layer][0].upload(np.array([row]), data[None])
        self._synchronize()

    def _download_windows(self, physical: Sequence[int]) -> list[_SwappedPage]:
        self._synchronize()
        copies: list[_SwappedPage] = [{} for _ in physical]
        for layer in self._layers(windowed=True):
            with self._physical_pages(layer, physical, writes=False) as (views, where):
                for copy, *place in zip(copies, *where, strict=True):
                    copy[layer] = [view[tuple(place)].copy() for view in views]
        self._synchronize()
        return copies

    def _upload_windows(self, physical: Sequence[int], copies: Sequence[_SwappedPage]) -> None:
        self._synchronize()
        for layer in copies[0]:
            with self._physical_pages(layer, physical, writes=True) as (views, where):
                for copy, *place in zip(copies, *where, strict=True):
                    for view, data in zip(views, copy[layer], strict=True):
                        view[tuple(place)] = data
        self._synchronize()

    def _pages(
        self, layer: nn.Attention, pages: Sequence[int], *, writes: bool
    ) -> AbstractContextManager[tuple[list[Bytes], tuple[Any, Any]]]:
        windows = self._windows if self._plan.attentions[layer].windowed else None
        return self._physical_pages(
            layer, (windows or self._page_map).physical(pages), writes=writes
        )

    @contextmanager
    def _physical_pages(
        self, layer: nn.Attention, physical: Sequence[int], *, writes: bool
    ) -> Iterator[tuple[list[Bytes], tuple[Any, Any]]]:
        """Views by page, and the physical pages' index in them. A GPU's blocks are copied whole."""
        blocks, within = np.divmod(physical, BLOCK_PAGES)
        if layer in self._views:
            yield self._views[layer], (blocks, within)
            return
        needed, numbers = np.unique(blocks, return_inverse=True)
        copies = [tensor.download(needed) for tensor in self._tensors[layer]]
        yield self._plan.attentions[layer].by_page(layer, copies), (numbers, within)
        for tensor, copy in zip(self._tensors[layer], copies, strict=True) if writes else ():
            tensor.upload(needed, copy)

    def _allocate(self, device: Device, resources: ExitStack) -> None:
        plan = self._plan
        layers = [layer for layer in plan.tensors if plan.devices[layer] is device]
        own = [(layer, spec) for layer in layers for spec in plan.tensors[layer]]
        self._arenas.append(arena := Arena(len(own)))
        handles = [arena.tensor(spec.type, spec.shape, name=spec.name) for _, spec in own]
        purpose = f"a KV cache of {plan.cells:,} tokens on {device.name}"
        if device.is_cpu:
            host, contents = buffers.HostBuffer.holding(handles, purpose=purpose)
            resources.callback(host.close)
            host.advise("NOHUGEPAGE")  # Or each layer's first token would cost megabytes.
        else:
            gpu = buffers.DeviceBuffer(arena, device.buffer_type(), weights=False, purpose=purpose)
            resources.callback(gpu.close)
        for index, (layer, spec) in enumerate(own):
            pieces, size = 1 + plan.states, spec.type.nbytes(spec.shape)
            if isinstance(layer, nn.Attention):
                pieces = plan.cells_of(plan.attentions[layer]) // BLOCK
            data = contents[index].reshape(pieces, -1) if device.is_cpu else None
            self._tensors[layer].append(_Tensor(handles[index], size // pieces, data))

    def _pages_before_window(self, layer: nn.Attention, length: int) -> int:
        """The number of pages that have left a layer's sliding window."""
        return self._windows.first_page(length) if self._windows and layer.window else 0

    def _rows(self, layer: nn.Attention, length: int) -> int:
        return length - PAGE_SIZE * self._pages_before_window(layer, length)

    def _needs_whole_length(self, length: int) -> bool:
        return bool(self._recurrent or (self._windows and self._windows.first_page(length)))

    def _sizes(self, snapshot: KVSnapshot, *, drafts: bool) -> Iterator[int]:
        for layer in self._plan.attentions:
            if (layer in self._plan.draft_layers) != drafts:
                continue
            for kind, size, *_ in snapshot.stored(layer):
                whole = self._rows(layer, snapshot.length) * kind.nbytes((layer.kv_heads, size))
                yield -1 if size % kind.block else whole  # No such snapshot exists.

    def _state_sizes(self) -> list[int]:
        return [self._tensors[layer][0].piece_bytes for layer in self._recurrent]


def _converted(rows: Bytes, held: Stored, wanted: Stored) -> Bytes:
    """A snapshot's rows as the KV cache stores them."""
    runs = [part.run if part.type.block > 1 else 0 for part in (held, wanted)]
    if held.type is not wanted.type or runs[0] != runs[1]:
        values = dequantize(rows, held.type) * np.float32(held.scale / wanted.scale)
        for run in filter(None, runs) if runs[0] != runs[1] else ():  # Undo one, apply the other.
            values = values.reshape(-1, run) @ hadamard(run)
        rows = quantize(values.reshape(len(rows), -1), wanted.type)
    return rows
