"""The indexer's and sparse attention's kernels, against numpy."""

import numpy as np
import pytest

from llamaloom import nn
from llamaloom.hookspecs.kernels import Blocks, Heads, Pages
from llamaloom.memory import Batch, PreparedBatch
from tests import sparse_reference
from tests.backend_cpu.driver import Node
from tests.backend_cpu.test_attention import Layer, assert_close, inputs, stored

TOKENS = 300
STEPS = [150, 1, 2, 146, 1]


def steps(own, counts, k, v=None):
    """Stores the keys of one sequence, and yields each step's rows, pages and write."""
    for start, end in zip(np.cumsum([0, *counts]), np.cumsum(counts), strict=False):
        count, rows = int(end - start), slice(start, end)
        step = PreparedBatch(Batch([0] * count, range(start, end), [0] * count, []), own.table)
        table = step.page_table(3 * count + len(step.members[0].pages))
        pages = Pages(
            pool=own.pool,
            key_type=own.types[0],
            value_type=own.types[1],
            table=Node.of(np.array(table, np.int32)),
            tokens=count,
            longest=int(end),
        )
        keys, values = Heads(node=Node.of(k[rows])), None if v is None else Node.of(v[rows])
        yield rows, pages, own.kernels.remember(own.g, own.layer, pages, keys, values)


def selected(own, counts, q, k, weights):
    found = []
    for rows, pages, after in steps(own, counts, k):
        given = None if weights is None else Node.of(weights[rows])
        node = own.kernels.select(
            own.g, own.layer, pages, Heads(node=Node.of(q[rows])), given, after
        )
        blocks = node.data.view(np.int32).reshape(node.shape)
        assert (np.diff(blocks) >= 0).all()
        found += [[sorted(set(row)) for row in token] for token in blocks.tolist()]
    return found


def attended(own, counts, chosen, size, q, k, v):
    found = []
    for rows, pages, after in steps(own, counts, k, v):
        node = None
        if chosen:
            width = len(chosen[-1][0])
            padded = [[row + row[-1:] * (width - len(row)) for row in one] for one in chosen[rows]]
            node = Node.of(np.array(padded, np.int32))
        among, queries = Blocks(node=node, size=size), Heads(node=Node.of(q[rows]))
        node = own.kernels.attend_among(own.g, own.layer, pages, queries, among, own.sinks, after)
        found.append(node.values)
    return np.concatenate(found)


def random_blocks(size, top, each=1):
    """As from an indexer with pooled keys."""
    shuffled = np.random.default_rng(0).permutation
    return [
        [[*sorted(shuffled(newest)[:top].tolist()), newest] for _ in range(each)]
        for newest in np.arange(1, TOKENS + 1) // size
    ]


@pytest.mark.parametrize(
    ("indexer", "weighted", "kind"),
    [
        (nn.Indexer(64, 128, top=40), True, "F16"),
        (nn.Indexer(7, 32, top=20, block=2), False, "Q8_0"),
        (nn.BlockIndexer(3, 48, top=9, block=4, local=2), False, "F16"),
        (nn.BlockIndexer(2, 32, top=1, block=128), False, "Q4_0"),
    ],
)
def test_an_indexer_selects_the_best_blocks_in_any_batch(g, library, indexer, weighted, kind):
    q, k, w = inputs(indexer, TOKENS)
    weights = np.ascontiguousarray(w[:, 0, : indexer.heads]) if weighted else None
    ours, whole = (
        selected(Layer(g, library, indexer, [kind] * 2), counts, q, k, weights)
        for counts in (STEPS, [TOKENS])
    )
    assert ours == whole
    expected, margins = sparse_reference.selections(indexer, q, stored(k, kind), weights)
    assert len(clear := np.flatnonzero(margins > 3e-4)) > 0.9 * TOKENS
    assert [ours[at] for at in clear] == [expected[at] for at in clear]


def test_of_equal_scores_the_earlier_is_selected(g, library):
    indexer = nn.Indexer(2, 16, top=25)
    q, k, _ = inputs(indexer, TOKENS)
    k, weights = k[np.arange(TOKENS) % 3], np.tile(np.float32([1, -1]), (TOKENS, 1))
    expected, _ = sparse_reference.selections(indexer, q, stored(k, "F16"), weights)
    assert selected(Layer(g, library, indexer), STEPS, q, k, weights) == expected


@pytest.mark.parametrize(
    ("layer", "size", "top", "each", "types"),
    [
        (nn.SparseAttention(37, 1, 96, value_size=64, latent=True), 1, 140, 1, ["F16"] * 2),
        (nn.SparseAttention(2, 1, 64, latent=True), 1, 140, 1, ["Q4_0"] * 2),
        (nn.SparseAttention(4, 2, 256), 4, 40, 1, ["F16"] * 2),
        (nn.SparseAttention(4, 2, 64, value_size=32), 32, 5, 2, ["Q8_0", "Q4_0"]),
    ],
)
def test_sparse_attention_sees_only_the_selection(g, library, layer, size, top, each, types):
    q, k, v = inputs(layer, TOKENS)
    chosen, v = random_blocks(size, top, each), None if layer.latent else v[..., : layer.value_size]
    ours, whole = (
        attended(Layer(g, library, layer, types), counts, chosen, size, q, k, v)
        for counts in (STEPS, [TOKENS])
    )
    assert np.array_equal(ours, whole)
    k = stored(k, types[0])
    v = k if layer.latent else stored(v, types[1])
    assert_close(ours, sparse_reference.attention(layer, chosen, size, q, k, v))


@pytest.mark.parametrize(("size", "top"), [(4, 30), (32, 0)])
def test_compressed_attention_sees_recent_tokens_and_complete_blocks(g, library, size, top):
    layer = nn.CompressedAttention(4, 64, recent=125, block=size)
    (q, k, _), sinks = inputs(layer, TOKENS), np.float32([0, 1, 5, -2])
    chosen = random_blocks(size, top) if top else None
    ours = attended(Layer(g, library, layer, sinks=sinks), STEPS, chosen, size, q, k, None)
    raw, compressed = np.split(stored(k, "F16"), 2, 1)
    assert_close(ours, sparse_reference.attention(layer, chosen, size, q, raw, compressed, sinks))
