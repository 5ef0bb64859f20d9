"""Puts the nodes of kernels/product.cpp and kernels/recurrent.cpp into graphs."""

import ctypes
import dataclasses
import itertools
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_void_p

import numpy as np
from numpy.typing import NDArray

from llamaloom import nn
from llamaloom.hookspecs import kernels
from llamaloom.hookspecs.kernels import (
    Activations,
    Choices,
    Graph,
    Matrix,
    Node,
    States,
    TensorType,
)

from .library import Library

_MAX_MATRICES = 3
_ROWS, _RUN = 4, 16  # A recurrent kernel takes so many rows of a state, and columns, at once.
_PLAIN, _GATED, _GELU, _SCALED = range(4)


class _Product(ctypes.Structure):
    _fields_ = (
        ("team", c_void_p),
        ("inputs", c_int32),
        ("columns", c_int32),
        ("form", c_int32),
        ("epsilon", c_float),
        ("prepared", c_int32),
        ("ending", c_int32),
        ("routed", c_int32),
        ("outputs", c_int32),
        ("types", c_int32 * _MAX_MATRICES),
        ("widths", c_int32 * _MAX_MATRICES),
        ("bias_by_row", c_int32 * _MAX_MATRICES),
    )


class CpuProducts(kernels.Products):
    def __init__(self, library: Library) -> None:
        self.name = library.name
        self.panel = library.constant("panel")
        self._library = library
        self._team = library.new_team()
        self._own_input_bytes = library.constant("own_input_bytes")

    def packs(self, kind: TensorType) -> bool:
        return self._form(kind) >= 0

    def expanded(self, kind: TensorType) -> TensorType | None:
        id = kind.id + self._library.constant("expanded")
        size = self._library.calls.loom_block_bytes(id)
        return dataclasses.replace(kind, id=id, block_bytes=size) if size else None

    def pack(self, kind: TensorType, rows: NDArray[np.uint8], into: NDArray[np.uint8]) -> None:
        columns = into.shape[1] // kind.block_bytes * kind.block
        source, target = c_void_p(rows.ctypes.data), c_void_p(into.ctypes.data)
        self._library.calls.loom_pack(kind.id, source, len(rows), columns, target)

    def get_rows(self, g: Graph, matrix: Matrix, numbers: Node, count: int) -> Node:
        function, shape = self._library.node("get_rows"), (count, matrix.columns)
        return g.custom(function, None, [matrix.node, numbers], shape, matrix.type.name)

    def project(
        self,
        g: Graph,
        x: Activations,
        matrices: Sequence[Matrix],
        *,
        residual: Node | None = None,
        choices: Choices | None = None,
    ) -> list[Node]:
        rows = choices.count if choices else x.rows
        results = []
        for _, alike in itertools.groupby(matrices, lambda matrix: self._form(matrix.type)):
            while some := list(itertools.islice(alike, _MAX_MATRICES)):
                whole = self._multiply(g, x, some, residual, choices, ending=_PLAIN)
                offset = 0
                for matrix in some:
                    part = (rows, matrix.rows)
                    results.append(g.view(whole, part, offset=offset) if some[1:] else whole)
                    offset += rows * matrix.rows
        return results

    def gate(
        self, g: Graph, x: Activations, gate: Matrix, up: Matrix, *, choices: Choices | None = None
    ) -> Node | None:
        if self._form(gate.type) != self._form(up.type):
            return None
        return self._multiply(g, x, [gate, up], None, choices, ending=_GATED)

    def gelu(self, g: Graph, x: Activations, matrix: Matrix) -> Node:
        return self._multiply(g, x, [matrix], None, None, ending=_GELU)

    def scaled(
        self, g: Graph, x: Activations, matrix: Matrix, factors: Node, *, residual: Node | None
    ) -> Node:
        return self._multiply(g, x, [matrix], residual, None, ending=_SCALED, factors=factors)

    def blend(self, g: Graph, each: Node, shares: Node, shape: tuple[int, ...]) -> Node:
        return g.custom(self._library.node("blend"), None, [each, shares], shape)

    def convolve(
        self, g: Graph, layer: nn.Convolution, states: States, inputs: Sequence[Node | None]
    ) -> Node | None:
        width, taps = layer.width, layer.size
        fits = width % _RUN == 0 and taps <= self._library.constant("max_taps")
        if not fits or layer.activation not in (None, nn.silu):
            return None
        silu = self._team if layer.activation else None  # Any address says so.
        sources = [states.pool, states.table, *inputs]
        return g.custom(self._library.node("convolve"), silu, sources, (states.tokens, width))

    def delta_rule(
        self, g: Graph, layer: nn.DeltaRule, states: States, inputs: Sequence[Node]
    ) -> Node | None:
        return self._recur(g, "delta_rule", layer, states, inputs)

    def scan(self, g: Graph, layer: nn.Scan, states: States, inputs: Sequence[Node]) -> Node | None:
        return self._recur(g, "scan", layer, states, inputs)

    def _recur(
        self, g: Graph, name: str, layer: nn.Recurrent, states: States, inputs: Sequence[Node]
    ) -> Node | None:
        heads, rows, size = layer.state_shape
        if rows % _ROWS or size % _RUN or size > self._library.constant("state_columns"):
            return None
        sources, shape = [states.pool, states.table, *inputs], (states.tokens, heads, rows)
        return g.custom(self._library.node(name), self._team, sources, shape)

    def _form(self, kind: TensorType) -> int:
        return int(self._library.calls.loom_form(kind.id))

    def _multiply(
        self,
        g: Graph,
        x: Activations,
        matrices: Sequence[Matrix],
        residual: Node | None,
        choices: Choices | None,
        *,
        ending: int,
        factors: Node | None = None,
    ) -> Node:
        library, form = self._library, self._form(matrices[0].type)
        row_bytes = library.calls.loom_prepared_row_bytes(form, matrices[0].columns)
        widths = tuple(matrix.rows for matrix in matrices)
        product = _Product(
            team=ctypes.addressof(self._team),
            inputs=x.rows,
            columns=matrices[0].columns,
            form=form,
            epsilon=x.epsilon,
            prepared=x.rows > 1 or row_bytes > self._own_input_bytes,
            ending=ending,
            routed=choices is not None,
            outputs=choices.count if choices else x.rows,
            types=tuple(matrix.type.id for matrix in matrices),
            widths=widths,
            bias_by_row=tuple(matrix.bias_by_row for matrix in matrices),
        )
        inputs = [x.node, x.norm]
        if product.prepared:
            prepared = g.custom(library.node("prepare"), product, inputs, (x.rows, row_bytes), "I8")
            inputs = [prepared, None]
        extra = residual
        if choices:
            words = (1 + 4 * choices.count,)
            extra = g.custom(library.node("route"), None, [choices.node], words, "I32")
        sources = [*inputs, extra, *(node for m in matrices for node in (m.node, m.bias))]
        sources += [factors] * (ending == _SCALED)
        shape = product.outputs, widths[0] if ending == _GATED else sum(widths)
        return g.custom(library.node("multiply"), product, sources, shape)
