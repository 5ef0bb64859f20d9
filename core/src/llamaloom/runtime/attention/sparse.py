"""Sparse attention on ggml's operations: every cell is scored, and a selection becomes a mask.

A selection numbers blocks within their sequence, so that layers on any device can share it. Inputs
that the host computes lead from those numbers to cells, and back.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...ggml.arena import Shape
from ...ggml.library import Handle
from ...ggml.types import F16, F32, I32
from ...memory import PAGE_SIZE, PreparedBatch
from ...nn import Tensor
from ..graph.builder import GraphBuilder

_MAX_SCORED_ROWS = 2048
"""Heads are scored a few at a time, so that the scores take at most so many rows of all cells."""
_FORCED = 1e30


class Selection(NamedTuple):
    """A lowered selection."""

    blocks: Handle
    """(tokens, selections, width) of I32. It may have repeats, and blocks that are yet to come."""
    ascending: bool

    def in_order(self, g: GraphBuilder) -> Handle:
        if self.ascending:
            return self.blocks
        shape = tuple(self.blocks.ne)[2::-1]
        negated = g.op("scale", g.op("cast", self.blocks, F32.id), -1)
        order = g.op("argsort_top_k", negated, shape[-1])
        return _take(g, self.blocks, order, shape)


def select(
    g: GraphBuilder, node: Tensor, q: Handle, keys: Handle, weights: Handle | None, *, cells: int
) -> Selection:
    """Run an indexer on the first `cells` of its keys."""
    indexer, tokens = node.subject, node.shape[0]
    blocks, heads = _block_count(indexer, cells), indexer.selections
    if isinstance(indexer, nn.BlockIndexer):
        products = g.product_in_f32(keys, g.reshape(q, (tokens * heads, indexer.head_size)))
        by_cell = g.reshape(
            _transposed(g, products, (tokens, heads, cells)), (tokens, cells, heads)
        )
        own = g.op("get_rows", by_cell, _key_cells(g, indexer, tokens, blocks * indexer.block))
        by_block = g.reshape(g.op("transpose", own), (tokens * heads * blocks, indexer.block))
        scores = _take(g, by_block, g.op("top_k", by_block, 1), (tokens, heads, blocks))
    else:
        summed = _summed_scores(g, node, q, keys, weights, cells)
        scores = _take(g, summed, _key_cells(g, indexer, tokens, blocks), (tokens, 1, blocks))

    def bias(step: PreparedBatch) -> NDArray[np.float32]:
        age = _newest(indexer, step) - np.arange(blocks)
        return np.select([age < 0, age < indexer.local], [-np.inf, _FORCED]).astype(np.float32)

    name = f"bias of {blocks} blocks {_kind(indexer)}"
    scores = g.op("add", scores, g.step_input(name, F32, (tokens, 1, blocks), bias))
    return Selection(g.op("top_k", scores, min(indexer.kept, blocks)), ascending=False)


def mask(g: GraphBuilder, node: Tensor, among: Selection | None, *, cells: int) -> Handle:
    """(selections, 1, tokens, keys) of F16. A cell of compressed attention has two keys."""
    (layer, _), tokens = node.subject, node.shape[0]
    recent = layer.recent if isinstance(layer, nn.CompressedAttention) else 0
    keys = 2 * cells if recent else cells
    if among is None:

        def static(step: PreparedBatch) -> NDArray[np.float16]:
            seen = _key_blocks(step, cells, layer.block, recent) >= 0
            return np.where(seen, np.float16(0), np.float16(-np.inf))

        return g.step_input(f"mask {keys} {layer.block} {recent}", F16, (tokens, keys), static)

    indexer = node.inputs[2].subject
    if (key := (node.inputs[2], cells, recent)) not in g.shared:
        heads, width = indexer.selections, among.blocks.ne[0]
        entries = 1 + _block_count(indexer, cells)  # The last is for the keys that are not seen.
        rows = tokens * heads
        hidden, zeros = _filled(g, -np.inf, rows, entries), _filled(g, 0, rows, width)
        chosen = g.op("set_rows", hidden, zeros, g.reshape(among.blocks, (rows, width)))
        chosen = g.reshape(
            _transposed(g, chosen, (tokens, heads, entries)), (tokens, entries, heads)
        )
        blocks = g.step_input(
            f"blocks of {keys} keys {entries} {indexer.block} {recent}",
            I32,
            (tokens, keys),
            lambda step: _key_blocks(step, cells, indexer.block, recent) % np.int32(entries),
        )
        by_head = _transposed(g, g.op("get_rows", chosen, blocks), (tokens * keys, heads))
        g.shared[key] = g.op("cast", g.reshape(by_head, (heads, 1, tokens, keys)), F16.id)
    return g.shared[key]


def _summed_scores(
    g: GraphBuilder, node: Tensor, q: Handle, keys: Handle, weights: Handle | None, cells: int
) -> Handle:
    """(tokens, cells)."""
    tokens, heads, size = node.inputs[0].shape
    q, total = g.reshape(q, (tokens, heads, size)), None
    weights = weights and g.reshape(weights, (tokens, heads))
    for first in range(0, heads, step := max(1, _MAX_SCORED_ROWS // tokens)):
        count = min(step, heads - first)
        some = g.view(q, (tokens, count * size), (heads * size,), offset=first * size)
        scores = g.op("relu", g.product_in_f32(keys, g.reshape(some, (tokens * count, size))))
        if weights:
            own = g.view(weights, (tokens, count), (heads,), offset=first)
            scores = g.op("mul", scores, g.reshape(own, (tokens * count, 1)))
        by_cell = _transposed(g, scores, (tokens, count, cells))
        part = g.op("sum_rows", g.reshape(by_cell, (tokens, cells, count)))
        total = g.op("add", total, part) if total else part
    return g.reshape(total, (tokens, cells))


def _key_cells(g: GraphBuilder, indexer: nn.Indexer, tokens: int, count: int) -> Handle:
    """The cells of each token's first `count` keys. Its own stands in for those yet to come."""
    places = np.arange(count, dtype=np.int32)
    places = (places + 1) * indexer.block - 1 if indexer.pooled else places

    def fill(step: PreparedBatch) -> NDArray[np.int32]:
        found = np.empty((tokens, count), np.int32)
        for _, rows, pages in step.members:
            cells = np.add.outer(np.array(pages, np.int32) * PAGE_SIZE, np.arange(PAGE_SIZE))
            found[rows] = cells.take(np.minimum(places, np.asarray(step.positions)[rows, None]))
        return found

    return g.step_input(f"cells of {count} keys {_kind(indexer)}", I32, (tokens, count), fill)


def _key_blocks(step: PreparedBatch, cells: int, block: int, recent: int) -> NDArray[np.int32]:
    """For each token, the block that it must select to see each key, or -1 if it never does."""
    ahead, own = step.ahead(cells), np.asarray(step.positions)[:, None]
    blocks = np.where(ahead <= 0, (own + ahead) // block, -1)
    if recent:  # The next token's block is always selected, so it stands for the recent keys.
        near = np.where((ahead <= 0) & (ahead > -recent), (own + 1) // block, -1)
        blocks = np.stack([near, np.where((own + ahead) % block == block - 1, blocks, -1)], -1)
    return np.ascontiguousarray(blocks, np.int32)


def _newest(indexer: nn.Indexer, step: PreparedBatch) -> NDArray[np.int32]:
    positions = np.asarray(step.positions)[:, None] + (1 if indexer.pooled else 0)
    return np.asarray(positions // indexer.block, np.int32)


def _block_count(indexer: nn.Indexer, cells: int) -> int:
    return cells // indexer.block + 1 if indexer.pooled else -(-cells // indexer.block)


def _kind(indexer: nn.Indexer) -> tuple[int, int, bool]:
    return indexer.block, indexer.local, indexer.pooled


def _transposed(g: GraphBuilder, x: Handle, shape: Shape) -> Handle:
    return g.op("transpose", g.reshape(x, shape))


def _filled(g: GraphBuilder, value: float, rows: int, count: int) -> Handle:
    """(rows, count, 1)."""
    return g.op("repeat_4d", g.constant(f"one {value}", np.array([value])), 1, count, rows, 1)


def _take(g: GraphBuilder, x: Handle, indices: Handle, shape: Shape) -> Handle:
    """numpy's take_along_axis, on the last axis."""
    rows = x.ne[1] * x.ne[2]
    singles, indices = g.reshape(x, (rows, x.ne[0], 1)), g.reshape(indices, (rows, indices.ne[0]))
    return g.reshape(g.op("get_rows", singles, indices), shape)
