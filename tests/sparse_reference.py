"""Indexers and sparse attention in numpy, token by token and in F64."""

import numpy as np

from llamaloom import nn


def selections(indexer, q, k, weights=None):
    """For each token and selection, its blocks. Then how clearly each token's last choice won.

    `q` is (tokens, heads, size) and `k` is (tokens, 1, size). Of equal scores the earlier wins.
    """
    found, margins, size = [], [], indexer.block
    for at, query in enumerate(q.astype(np.float64)):
        products = np.einsum("hd,kd->hk", query, k[: at + 1, 0])
        if isinstance(indexer, nn.BlockIndexer):
            scores, tail = np.maximum.reduceat(products, range(0, at + 1, size), 1), []
            scores[:, max(0, scores.shape[1] - indexer.local) :] = np.finfo(np.float32).max
        else:
            own = np.ones(len(query)) if weights is None else weights[at]
            scores = (own[:, None] * products[:, size - 1 :: size].clip(0)).sum(0, keepdims=True)
            tail = [(at + 1) // size] if size > 1 else []
        order = np.argsort(-scores, kind="stable")
        found.append([sorted([*row[: indexer.top], *tail]) for row in order])
        edge = np.take_along_axis(scores, order[:, indexer.top - 1 : indexer.top + 1], 1)
        margins.append(np.min(-np.diff(edge), initial=np.inf) / np.abs(products).max())
    return found, np.array(margins)


def attention(layer, chosen, size, q, k, v, sinks=None):
    """Among the `chosen` blocks of this size. For compressed attention, `v` is the second key."""
    result = np.empty((len(q), layer.heads, layer.value_size))
    for at, head in np.ndindex(result.shape[:2]):
        kv_head, positions = head * k.shape[1] // layer.heads, np.arange(at + 1)
        blocks = chosen[at][kv_head % len(chosen[at])] if chosen else positions
        seen = positions[np.isin(positions // size, blocks)]
        if isinstance(layer, nn.CompressedAttention):
            ends = seen[seen % size == size - 1]
            keys = values = np.concatenate([k[positions[-layer.recent :], 0], v[ends, 0]])
        else:
            keys, values = k[seen, kv_head], v[seen, kv_head, : layer.value_size]
        weights = np.exp(keys.astype(np.float64) @ q[at, head] * layer.scale)
        sink = 0 if sinks is None else np.exp(sinks[head])
        result[at, head] = weights @ values / (weights.sum() + sink)
    return result.reshape(len(q), -1)
