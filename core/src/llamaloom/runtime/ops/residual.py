"""Adds control vectors and image embeddings to the residual stream, between blocks.

Where there are several streams, as (tokens, streams, width), each gets the same.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...config.adapters import AdapterOptions
from ...errors import InputError, PluginError, UnsupportedError
from ...ggml.library import Handle
from ...ggml.types import F32
from ...memory import PreparedBatch
from ...modelfile.directions import read_directions
from ...nn import Operation, Tensor
from ...nn.module import Edit, edits
from ..graph.builder import GraphBuilder
from ..graph.lowering import Rule

Directions = NDArray[np.float32]
"""(layers, width): what is added to each block's output."""
_STEER = Operation("steer", row_wise=True)
_ENTER, _DEEPEN = Operation("enter"), Operation("deepen")


def blocks_of(model: nn.Model, purpose: str) -> list[nn.Module]:
    blocks = getattr(model, "blk", None)
    if not (isinstance(blocks, list) and all(isinstance(one, nn.Module) for one in blocks)):
        raise UnsupportedError(
            f"This model has no single stack of blocks, so it takes no {purpose}."
        )
    return blocks


def read_control_vectors(model: nn.Model, options: AdapterOptions) -> Directions | None:
    """The sum of the options' control vectors, within their range of layers."""
    if not options.control_vector:
        return None
    layers = len(blocks_of(model, "control vector"))
    first, last = options.control_vector_layer_range or (0, 0)
    first, last = max(first, 0), last if last > 0 else layers  # As llama.cpp reads them.
    if first > min(last, layers - 1):
        raise InputError(
            f"control_vector_layer_range is {options.control_vector_layer_range}, which holds none "
            f"of the model's layers. They are 0 to {layers - 1}."
        )
    total = np.zeros((layers, model.config.width), np.float32)
    for one in options.control_vector:
        own = read_directions(one.path, layers=layers, width=model.config.width)
        total[first : last + 1] += own[first : last + 1] * (1 if one.scale is None else one.scale)
    return total


@contextlib.contextmanager
def edited(model: nn.Model, directions: Directions | None, depth: int) -> Iterator[None]:
    """Within this, tracing records the additions. `depth` is as in `GraphKey`."""

    entries = model.layers_of(nn.ImageEntry) if depth else []

    def before(layer: int, x: Tensor) -> Tensor:
        return _edit(_ENTER, x, 0) if depth and not layer and not entries else x

    def after(layer: int, x: Tensor) -> Tensor:
        x = _edit(_DEEPEN, x, layer + 1) if layer + 1 < depth else x
        return _edit(_STEER, x, layer) if directions is not None and directions[layer].any() else x

    def _edit(op: Operation, x: Any, layer: int) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[1:][-1:] != (model.config.width,):
            raise PluginError(f"A block takes or gives {x!r:.60}, to which nothing can be added.")
        return op(x, layer)

    blocks = blocks_of(model, "edits") if depth or directions is not None else []
    changes: dict[nn.Module, Edit] = {
        block: (functools.partial(before, layer), functools.partial(after, layer))
        for layer, block in enumerate(blocks)
    }
    for entry in entries:
        changes[entry] = functools.partial(_edit, _ENTER, layer=0), lambda x: x
    token = edits.set(changes)
    try:
        yield
    finally:
        edits.reset(token)


def rules(directions: Directions | None) -> dict[Operation, Rule]:
    def steer(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
        assert directions is not None
        table, width = g.constant("directions", directions), node.shape[-1]
        return g.op("add", x, g.view(table, (width,), offset=node.subject * width))

    return {_STEER: steer, _ENTER: _enter, _DEEPEN: _deepen}


def _enter(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    def fill(step: PreparedBatch) -> NDArray[np.float32]:
        texts = np.ones(node.shape[0], np.float32)
        for row, values, _ in step.embedded:
            texts[row : row + len(values)] = 0
        return texts

    return _deepen(g, node, g.op("mul", x, g.step_input("texts", F32, _by_token(node, 1), fill)))


def _deepen(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    width = node.shape[-1]

    def fill(step: PreparedBatch) -> NDArray[np.float32]:
        rows, start = np.zeros((node.shape[0], width), np.float32), node.subject * width
        for row, values, _ in step.embedded:
            rows[row : row + len(values)] = values[:, start : start + width]
        return rows

    return g.op("add", x, g.step_input(f"images {node.subject}", F32, _by_token(node, width), fill))


def _by_token(node: Tensor, width: int) -> tuple[int, ...]:
    """The shape of a row for each token, which broadcasts over any streams."""
    return node.shape[0], *[1] * (len(node.shape) - 2), width
