"""Attention masks, in F16: minus infinity hides a cell from a token.

A token sees one range of its sequence's positions, so masks are written by slices and by whole
pages, and nothing is computed for each cell.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...memory import PAGE_SIZE, PreparedBatch, pages_for
from ...memory.batch import SequenceRows

Mask = NDArray[np.uint16]
HIDDEN = np.uint16(0xFC00)
_F16_MAX = 65504
_PAGE = np.dtype(f"V{2 * PAGE_SIZE}")  # A page's columns as one item, which numpy copies whole.
_VISIBLE_PAGE = np.zeros(1, _PAGE)


class MaskRule(NamedTuple):
    """All that a layer's mask depends on. Layers with one rule share a mask."""

    causal: bool = True
    window: int = 0
    sees: str | None = None
    sloped: bool = False
    """For ALiBi: a visible cell has minus its distance, which ggml multiplies by a head's slope."""
    chunked: bool = False
    causal_in_images: bool = False

    @classmethod
    def of(cls, layer: nn.Attention) -> "MaskRule":
        sight = layer.causal, layer.window, layer.sees
        return cls(*sight, bool(layer.alibi), layer.chunked, layer.causal_in_images)

    def ranges(self, step: PreparedBatch, rows: list[int]) -> list[tuple[int, int]]:
        """For each of one sequence's rows, the first position that it sees, and the end."""
        positions, first = [step.positions[row] for row in rows], 0
        if not self.causal:
            ends = [positions[-1] + 1] * len(rows)
        elif step.looks_ahead and not self.causal_in_images:
            lengths = step.visible_lengths()
            ends = [lengths[row] for row in rows]
        else:
            ends = [position + 1 for position in positions]
        if self.sees == "source" and step.sources:
            ends = [step.sources[rows[0]]] * len(rows)
        elif self.sees and step.sources:
            first = step.sources[rows[0]]
        if window := self.window:
            pairs = zip(positions, ends, strict=True)
            if self.chunked:
                return [(max(first, at - at % window), end) for at, end in pairs]
            return [(max(first, at - window + 1), min(end, at + window)) for at, end in pairs]
        return [(first, end) for end in ends]


def mask_by_position(
    step: PreparedBatch,
    rule: MaskRule,
    members: Sequence[SequenceRows],
    spans: Sequence[tuple[int, int]],
    width: int,
) -> Mask:
    """The members' rows, one after another. The columns are the positions from a span's start.

    A member's span is from the first position in any of its windows to its length.
    """
    mask = np.zeros((sum([len(member.rows) for member in members]), width), np.uint16)
    sees_whole_span = not (rule.sees or rule.sloped or rule.chunked)
    if len(mask) == len(members) and sees_whole_span:
        for line, (start, end) in enumerate(spans):
            mask[line, end - start :] = HIDDEN
        return mask
    done = 0
    for (_, rows, _), (start, _) in zip(members, spans, strict=True):
        _write(mask[done : done + len(rows)], step, rule, rows, rule.ranges(step, rows), start)
        done += len(rows)
    return mask


def mask_by_page(
    step: PreparedBatch,
    rule: MaskRule,
    members: Sequence[SequenceRows],
    width: int,
    places: NDArray[np.intp] | None = None,
) -> Mask:
    """The rows that the members have between them. The columns are the cells of whole pages.

    `places` has each physical page's index among those pages. By default it is its own number.
    """
    top = members[0].rows[0]
    mask = np.empty((sum([len(member.rows) for member in members]), width), np.uint16)
    by_page = mask.view(_PAGE)
    for _, rows, pages in members:
        ranges = rule.ranges(step, rows)
        firsts, ends = zip(*ranges, strict=True)
        low, high = min(firsts) // PAGE_SIZE, pages_for(max(ends))
        columns = np.array(pages[low:high], np.intp)
        if places is not None:
            columns = places[columns]
        # All the rows see the pages from `inner` to `outer` whole, and part of those around them.
        inner, outer = pages_for(max(firsts)), min(ends) // PAGE_SIZE
        if rule.sloped or inner > outer:
            inner = outer = high
        line = rows[0] - top
        mask[line] = HIDDEN
        by_page[line][columns[inner - low : outer - low]] = _VISIBLE_PAGE
        if len(rows) == 1 and inner < high and not rule.sloped:
            if low < inner:
                cell = int(columns[0]) * PAGE_SIZE
                mask[line, cell + firsts[0] % PAGE_SIZE : cell + PAGE_SIZE] = 0
            if outer < high:
                cell = int(columns[-1]) * PAGE_SIZE
                mask[line, cell : cell + ends[0] % PAGE_SIZE] = 0
            continue
        lines = np.array(rows)[:, None] - top
        mask[lines[1:, 0]] = mask[line].copy()
        for first, end in (low, inner), (outer, high):
            if first < end:
                edge = np.zeros((len(rows), (end - first) * PAGE_SIZE), np.uint16)
                _write(edge, step, rule, rows, ranges, first * PAGE_SIZE)
                by_page[lines, columns[None, first - low : end - low]] = edge.view(_PAGE)
    return mask


def _write(
    zeros: Mask,
    step: PreparedBatch,
    rule: MaskRule,
    rows: list[int],
    ranges: list[tuple[int, int]],
    start: int,
) -> None:
    """Fill in the rows of one sequence, whose columns are its positions from `start`."""
    width = zeros.shape[1]
    for index, (first, end) in enumerate(ranges):
        first, end = max(first - start, 0), min(max(end - start, 0), width)
        if first:
            zeros[index, :first] = HIDDEN
        zeros[index, end:] = HIDDEN
        if rule.sloped and first < end:
            own = step.positions[rows[index]] - start
            farthest = 1 << max(abs(first - own), abs(end - own)).bit_length()
            shift = farthest - own
            zeros[index, first:end] = _distances(farthest)[shift + first : shift + end]


@functools.cache
def _distances(farthest: int) -> Mask:
    """Minus each index's distance from `farthest`, as F16."""
    distances = np.abs(np.arange(-farthest, farthest + 1)).clip(max=_F16_MAX)
    return np.asarray((-distances).astype(np.float16).view(np.uint16))
