"""Collects an importance matrix (imatrix): sums squared activations inside the graph."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...ggml import buffers
from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...nn import Operation, Tensor
from ..graph.builder import GraphBuilder

sum_activations = Operation("sum_activations")


class ActivationSums(NamedTuple):
    """One step's imatrix statistics for one input: its summed squares, and their counts."""

    names: list[str]
    """Of the weights that share these inputs."""
    sums: NDArray[np.float32]
    """(groups, columns). A group is an expert, a head with a matrix of its own, or the whole."""
    counts: NDArray[np.float32]


class ActivationSumNodes(NamedTuple):
    """The graph's nodes that `ActivationSums` are read from."""

    node: Tensor
    sums: Handle
    counts: Handle

    def read(self) -> ActivationSums:
        sums = np.empty(self.node.shape, np.float32)
        counts = np.empty(len(sums), np.float32)
        buffers.read(self.sums, sums)
        buffers.read(self.counts, counts)
        return ActivationSums(
            [layer.weight.name for layer in _layers(*self.node.subject)], sums, counts
        )


def activation_sums_for(operations: Iterable[Tensor]) -> list[Tensor]:
    """An imatrix operation for each matrix product, which its subject lists."""
    return [
        Tensor(sum_activations, (*node.inputs, [node]), (math.prod(shape[:-2]), shape[-1]))
        for node in operations
        if node.op.uses_matrices
        for shape in [_layers(node)[0].weight.shape]
    ]


def rule(
    g: GraphBuilder, node: Tensor, x: Handle, chosen: Handle | None = None
) -> ActivationSumNodes:
    (groups, width), rows = node.shape, math.prod(node.inputs[0].shape[:-1])
    x = g.reshape(x, (rows, 1, width))
    squares = g.op("mul", x, x)
    if chosen is None:
        cycle = np.arange(rows, dtype=np.int32) % groups
        group = g.step_input(f"{rows} rows in {groups} groups", I32, (rows,), lambda _: cycle)
    else:
        if (uses := math.prod(node.inputs[1].shape) // rows) > 1:
            squares = g.op("repeat_4d", squares, width, uses, rows, 1)
        group = g.reshape(chosen, (rows := rows * uses,))
    ones = g.step_input(f"{rows} ones", F32, (rows, 1), lambda _: np.ones(rows, np.float32))
    # The gradient of looking rows up adds each row to the one that its index names.
    sums, counts = (
        g.op("get_rows_back", g.reshape(table, (rows, size)), group, g.tensor(F32, (groups, size)))
        for table, size in ((squares, width), (ones, 1))
    )
    return ActivationSumNodes(node, sums, counts)


def _layers(product: Tensor) -> list[Any]:
    return [*product.subject] if isinstance(product.subject, tuple | list) else [product.subject]
