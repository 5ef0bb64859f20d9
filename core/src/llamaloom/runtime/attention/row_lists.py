"""Paged attention on ggml's flash kernel, which reads the KV cells that a row list names.

A step's tokens are divided into groups, and each group is one node. Sequences with equally many
tokens, such as those that decode, are a group with a slice and a list for each. Others share one
slice, whose list has the pages of them all.

    tokens:  | a | b | c | d d d d d d d d | e e e | f f |
    groups:  |  3 slices |     1 slice     |   1 slice   |
"""

import functools
import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import F16, I32
from ...memory import PAGE_SIZE, PreparedBatch, pages_for
from ...memory.batch import SequenceRows
from ...nn import Tensor
from ..graph.builder import GraphBuilder
from .base import Extent, Slices, padded, whole_blocks
from .masked import FlashAttention
from .masks import HIDDEN, Mask, MaskRule, mask_by_page, mask_by_position

_MAX_MERGED = 1 << 20
"""Groups merge while their tokens times their cells stay under this, which makes fewer graphs."""
_LISTED_POOLS = 2
"""The lists of groups with several slices name at most this many times the pool's cells.

Sequences may share a prefix, lists are padded to the longest, and Metal copies all that they name.
"""
_SCANNED_ROWS = 8
"""CUDA looks for the end of one token's list in so many rows of the mask, even if it has fewer."""
_WITHIN_PAGE = np.arange(PAGE_SIZE, dtype=np.int32)


@dataclass
class _Group:
    """Sequences whose rows are adjacent in the batch, with their tokens and visible cells."""

    members: list[SequenceRows]
    tokens: int
    cells: int
    even: bool = True
    """Whether each has equally many tokens."""


class RowListAttention(FlashAttention):
    """Flash attention over the cells of a step's own sequences, wherever they are in the pool."""

    @property
    def reads_from_start(self) -> bool:
        """CUDA converts all keys and values that it is given to F16, whether listed or not."""
        return not (self.key_type is self.value_type is F16)

    def extent(self, step: PreparedBatch, window: int, cells: int) -> Extent:
        groups, room = [], _LISTED_POOLS * cells
        for group in _groups(step, window):
            members, count = group.members, len(group.members)
            longest = max([end - start for start, end in _spans(step, members, window)])
            length = min(padded(longest), cells)
            if count == 1 or (group.even and count * length <= room):
                groups.append(Slices(count, group.tokens // count, length))
                room -= count * length if count > 1 else 0
            else:
                listed = PAGE_SIZE * len(_union(step, members, window))
                groups.append(Slices(1, group.tokens, min(padded(listed), cells)))
        if len(step.tokens) == 1:
            # With no list, one token gets the backends' decode kernels, which convert nothing.
            used = whole_blocks(step.reach())
            if self.reads_from_start or used <= groups[0].length:
                return Extent(used)
        return Extent(
            min(padded(step.reach()), cells) if self.reads_from_start else cells, tuple(groups)
        )

    def largest_extent(self, tokens: int, sequences: int, cells: int) -> Extent:
        if tokens == 1 and self.reads_from_start:
            return Extent(cells)
        if sequences == 1 or tokens <= _LISTED_POOLS:
            return Extent(cells, (Slices(1, tokens, cells),))
        rest = Slices(1, tokens - _LISTED_POOLS, cells)
        return Extent(cells, (Slices(_LISTED_POOLS, 1, cells), rest))

    def _mix(self, g: GraphBuilder, node: Tensor, q: Handle, k: Handle, v: Handle) -> Handle:
        layer, _ = node.subject
        if not (groups := self.extent_in(g, layer).groups):
            return super()._mix(g, node, q, k, v)
        q = q if g.is_dense(q) or len(groups) == 1 == groups[0].count else g.op("cont", q)
        results, top = [], 0
        for group in groups:
            own, rows = q, group.count * group.tokens
            if len(groups) > 1 or group.count > 1:
                shape = group.count, group.tokens, layer.heads, layer.head_size
                own = g.view(q, shape, offset=top * layer.heads * layer.head_size)
            mask, lists = self._inputs(g, layer, group, top, lone=node.shape[0] == 1)
            mixed = self._flash(g, node, own, k, v, mask=mask, lists=lists)
            results.append(g.reshape(mixed, (rows, node.shape[1])))
            top += rows
        return functools.reduce(lambda a, b: g.op("concat", a, b, 1), results)

    def _inputs(
        self, g: GraphBuilder, layer: nn.Attention, group: Slices, top: int, *, lone: bool
    ) -> tuple[Handle, Handle]:
        """The mask and the row lists of the group whose first row is `top`."""
        rule, window = MaskRule.of(layer), layer.window
        count, tokens, length = group

        def members_of(step: PreparedBatch) -> list[SequenceRows]:
            return [m for m in step.members if top <= m.rows[0] < top + count * tokens]

        def lists(step: PreparedBatch) -> NDArray[np.int32]:
            members = members_of(step)
            if len(members) == count:
                return _own_lists(members, _spans(step, members, window), length)
            pages = sorted(_union(step, members, window))
            return _cells(pages + pages[-1:] * (length // PAGE_SIZE - len(pages)))

        def mask(step: PreparedBatch) -> Mask:
            members = members_of(step)
            if len(members) > count:
                pages = sorted(_union(step, members, window))
                places = np.zeros(pages[-1] + 1, np.intp)
                places[pages] = np.arange(len(pages))
                return mask_by_page(step, rule, members, length, places)
            own = mask_by_position(step, rule, members, _spans(step, members, window), length)
            if not lone:
                return own
            tall = np.full((_SCANNED_ROWS, length), HIDDEN)
            tall[0] = own
            return tall

        name, shape = f"{top} {count}x{tokens}x{length}", (count, 1, tokens, length)
        if lone:
            shape = 1, 1, _SCANNED_ROWS, length
        return (
            self.input(g, f"mask {name} {tuple(rule)}", F16, shape, mask),
            self.input(g, f"row lists {name} {window}", I32, (count, length), lists),
        )


def _groups(step: PreparedBatch, window: int) -> list[_Group]:
    if any(rows[-1] - rows[0] >= len(rows) for _, rows, _ in step.members):
        return [_Group(step.members, len(step.tokens), 0, even=False)]
    groups: list[_Group] = []
    for each, run in itertools.groupby(step.members, lambda member: len(member.rows)):
        members = list(run)
        tokens = each * len(members)
        cells = sum([end - start for start, end in _spans(step, members, window)])
        last = groups[-1] if groups else None
        if last and (last.tokens + tokens) * (last.cells + cells) <= _MAX_MERGED:
            groups[-1] = _Group(
                last.members + members, last.tokens + tokens, last.cells + cells, even=False
            )
        else:
            groups.append(_Group(members, tokens, cells))
    return groups


def _spans(
    step: PreparedBatch, members: Sequence[SequenceRows], window: int
) -> list[tuple[int, int]]:
    """For each member, the first position that any of its tokens may see, and its length."""
    at = step.positions
    return [
        (max(0, at[rows[0]] - window + 1) if window else 0, at[rows[-1]] + 1)
        for _, rows, _ in members
    ]


def _union(step: PreparedBatch, members: Sequence[SequenceRows], window: int) -> set[int]:
    """The pages that any of the members may see."""
    pairs = zip(members, _spans(step, members, window), strict=True)
    return set[int]().union(*(member.pages[start // PAGE_SIZE :] for member, (start, _) in pairs))


def _own_lists(
    members: Sequence[SequenceRows], spans: Sequence[tuple[int, int]], length: int
) -> NDArray[np.int32]:
    """Each member's cells in the order of their positions, from the start of its span.

    Its last page is repeated as padding. ggml's own padding reads cell 0, which may hold a NaN.
    """
    shifts = [start % PAGE_SIZE for start, _ in spans]
    width = pages_for(length + max(shifts))
    pages = array("i")
    for member, (start, _) in zip(members, spans, strict=True):
        own = array("i", member.pages[start // PAGE_SIZE :])
        pages += own + own[-1:] * (width - len(own))
    cells = _cells(pages).reshape(len(members), -1)
    if not any(shifts):
        return cells
    return np.array([line[shift:][:length] for line, shift in zip(cells, shifts, strict=True)])


def _cells(pages: Sequence[int]) -> NDArray[np.int32]:
    return np.asarray(np.asarray(pages, np.int32)[:, None] * PAGE_SIZE + _WITHIN_PAGE, np.int32)
