"""Lowers the embedding of hashed n-grams. ggml has no 64-bit integers, so the host hashes them.

A sequence's last tokens are a recurrent state, which the host reads before each step.
"""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ... import nn
from ...errors import PluginError
from ...ggml import buffers
from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...memory import PreparedBatch
from ...nn import Operation, Tensor, tables
from ..graph.builder import GraphBuilder


def _tokens(step: PreparedBatch, layer: nn.NGramEmbedding) -> NDArray[np.int64]:
    tokens = np.array(step.tokens, np.int64)
    for row, values, _ in step.embedded:
        tokens[row : row + len(values)] = layer.image_token
    return tokens


def _remembered(g: GraphBuilder, node: Tensor) -> Handle:
    _, layer = node.subject

    def fill(step: PreparedBatch) -> NDArray[np.float32]:
        return (_tokens(step, layer) + 1).astype(np.float32)

    return g.step_input(f"tokens of {id(layer)}", F32, node.shape, fill)


def _rows(g: GraphBuilder, node: Tensor, _: Handle) -> Handle:
    layer: nn.NGramEmbedding = node.subject
    pool, shape = g.stored(layer.earlier), (node.shape[0], layer.heads)

    def fill(step: PreparedBatch) -> NDArray[np.int32]:
        tokens, state = _tokens(step, layer), np.empty(layer.size - 1, np.float32)
        ngrams = np.empty((len(tokens), layer.size), np.int64)
        for member, row in zip(step.members, step.old_rows, strict=True):
            buffers.read_part(pool, state.view(np.uint8), row * state.nbytes)
            with np.errstate(invalid="ignore"):  # A loaded state may hold anything.
                series = np.concatenate([state.astype(np.int64) - 1, tokens[member.rows]])
            ngrams[member.rows] = sliding_window_view(series, layer.size)[:, ::-1]
        rows = layer.hashes(ngrams)
        if rows.shape != shape or not 0 <= rows.min() <= rows.max() < layer.weight.shape[0]:
            raise PluginError(
                f"The hashes of n-grams are not {shape} rows of {layer.weight.name}. "
                "This is a mistake in the architecture's plugin."
            )
        return np.ascontiguousarray(rows, np.int32)

    rows = g.step_input(f"n-grams of {id(layer)}", I32, (shape[0] * shape[1],), fill)
    return g.reshape(g.op("get_rows", g.stored(layer.weight), rows), node.shape)


RULES: dict[Operation, Callable[..., Handle]] = {
    tables.remembered_tokens: _remembered,
    tables.ngram_rows: _rows,
}
