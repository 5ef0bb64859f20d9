"""Lowering to a backend's matmul kernels, which fuse the norm before and the residual after."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import F32, I32
from ...hookspecs.kernels import Activations, Choices, Matrix, Products
from ...nn import Operation, Tensor
from ...nn import experts as expert_ops
from ...nn.layers import embed, gate_product, head_product, projection, weighted_rms_norm
from ...nn.tensor import add
from ..graph import lowering
from ..graph.builder import GraphBuilder
from ..graph.lowering import RULES, Deferred, Rule, declared, settle, takes_deferred
from ..loading.weights import Placement, Stream
from . import matmul
from .experts import by_token, expert_product

_deferred_norm = lowering.deferring(lowering.rms_norm)


class FusedMatmul:
    """The lowering rules that replace ggml's matrix products for packed weights."""

    def __init__(self, products: Products, placements: Mapping[nn.Weight, Placement]) -> None:
        self._products = products
        self._packed = {weight: p.packed_type for weight, p in placements.items() if p.panel}
        self._streams = {weight: p.stream for weight, p in placements.items() if p.stream}
        self._on_gpus = {weight for weight, p in placements.items() if p.device}

    @property
    def rules(self) -> dict[Operation, Rule]:
        return {
            embed: self._embed,
            weighted_rms_norm: self._rms_norm,
            projection: self._project,
            gate_product: self._gate,
            head_product: self._by_head,
            add: self._add,
            nn.gelu: self._gelu,
            expert_ops.product: lambda g, node, *inputs: self._experts(
                g, node, node.subject, *inputs
            ),
            expert_ops.gate_product: self._expert_gate,
            expert_ops.weighted_sum: self._blend,
        }

    def _rms_norm(self, g: GraphBuilder, node: Tensor, x: Handle) -> Any:
        on_gpu = node.subject.weight in self._on_gpus
        return (lowering.rms_norm if on_gpu else _deferred_norm)(g, node, x)

    def _embed(self, g: GraphBuilder, node: Tensor, tokens: Handle) -> Handle:
        if not (matrices := self._matrices(g, [node.subject])):
            return RULES[embed](g, node, tokens)
        rows = self._products.get_rows(g, matrices[0], tokens, node.shape[0])
        return matmul.adapted_rows(g, node, g.op("cast", rows, F32.id), tokens)

    @takes_deferred
    def _project(self, g: GraphBuilder, node: Tensor, x: Any) -> list[Any]:
        layers: Sequence[nn.Linear] = node.subject
        if len(layers) == 1 and layers[0].weight in self._packed and not layers[0].weight_scale:
            return [Deferred(node, (x,), lambda: self._linears(g, node, x, layers)[0])]
        return self._linears(g, node, x, layers)

    @takes_deferred
    def _add(self, g: GraphBuilder, node: Tensor, a: Any, b: Any) -> Handle:
        for product, other in ((b, a), (a, b)):
            whole = node.inputs[0].shape == node.inputs[1].shape
            if whole and isinstance(product, Deferred) and product.node.op is projection:
                x = _activations(g, product.inputs[0], node.shape[0])
                matrices = self._adapted(g, product.node.subject, x)
                return self._products.project(g, x, matrices, residual=settle(other))[0]
        return lowering.add(g, node, settle(a), settle(b))

    @takes_deferred
    def _gelu(self, g: GraphBuilder, node: Tensor, x: Any) -> Handle:
        if isinstance(x, Deferred) and x.node.op is projection:
            inputs = _activations(g, x.inputs[0], node.shape[0])
            fused = self._products.gelu(g, inputs, *self._adapted(g, x.node.subject, inputs))
            if fused is not None:
                return fused
        return declared(g, node, settle(x))

    @takes_deferred
    def _gate(self, g: GraphBuilder, node: Tensor, x: Any) -> Handle:
        scaled = any(layer.weight_scale for layer in node.subject)
        if not scaled and self._matrices(g, node.subject):
            inputs = _activations(g, x, node.shape[0])
            fused = self._products.gate(g, inputs, *self._adapted(g, node.subject, inputs))
            if fused is not None:
                return fused
        return g.op("swiglu_split", *self._linears(g, node, x, node.subject))

    @takes_deferred
    def _expert_gate(self, g: GraphBuilder, node: Tensor, x: Any, chosen: Handle) -> Handle:
        plain = not any(experts.weight in g.terms for experts in node.subject)
        stream, *others = {self._streams.get(experts.weight) for experts in node.subject}
        if plain and not others and (matrices := self._matrices(g, node.subject)):
            inputs, choices = _routed(g, node, x, chosen, stream)
            fused = self._products.gate(g, inputs, *matrices, choices=choices)
            if fused is not None:
                return g.reshape(fused, node.shape)
        if not any(experts.weight in self._packed for experts in node.subject):
            return RULES[expert_ops.gate_product](g, node, settle(x), chosen)
        both = (self._experts(g, node, experts, x, chosen) for experts in node.subject)
        return g.op("swiglu_split", *both)

    def _by_head(self, g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
        """The heads are experts, all of which every token has chosen."""
        if not (matrices := self._matrices(g, [node.subject])):
            return RULES[head_product](g, node, x)
        tokens, heads, _ = node.shape
        numbers = array("i", range(heads)) * tokens
        chosen = g.step_input(f"{tokens} by {heads} heads", I32, (tokens, heads), lambda _: numbers)
        x, choices = g.reshape(x, node.inputs[0].shape), Choices(node=chosen, count=len(numbers))
        inputs = Activations(node=x, rows=len(numbers))
        [product] = self._products.project(g, inputs, matrices, choices=choices)
        return matmul.adapted(g, node.subject.weight, g.reshape(product, node.shape), x, chosen)

    def _blend(self, g: GraphBuilder, node: Tensor, each: Handle, shares: Handle) -> Handle:
        if not g.on_gpus:
            shape = node.inputs[0].shape
            dense = g.reshape(each, shape), g.reshape(shares, shape[:2])
            if (fused := self._products.blend(g, *dense, node.shape)) is not None:
                return fused
        return RULES[expert_ops.weighted_sum](g, node, each, shares)

    def _experts(
        self, g: GraphBuilder, node: Tensor, experts: nn.Experts, x: Any, chosen: Handle
    ) -> Handle:
        if not (matrices := self._matrices(g, [experts])):
            return expert_product(g, node, experts, settle(x), chosen)
        inputs, choices = _routed(g, node, x, chosen, self._streams.get(experts.weight))
        [product] = self._products.project(g, inputs, matrices, choices=choices)
        product = matmul.rescaled(g, experts.weight_scale, g.reshape(product, node.shape), chosen)
        if experts.weight not in g.terms:
            return product
        x = by_token(g, node, settle(x))
        return matmul.adapted(g, experts.weight, product, x, chosen)

    def _linears(
        self, g: GraphBuilder, node: Tensor, x: Any, layers: Sequence[nn.Linear]
    ) -> list[Handle]:
        packed = [layer for layer in layers if layer.weight in self._packed]
        inputs = _activations(g, x, node.shape[0])
        matrices = self._adapted(g, packed, inputs)
        # A scale comes between the product and the bias, so the kernel cannot add that.
        fused = [
            replace(matrix, bias=None, bias_by_row=False) if layer.weight_scale else matrix
            for layer, matrix in zip(packed, matrices, strict=True)
        ]
        products = dict(zip(packed, self._products.project(g, inputs, fused), strict=True))
        for layer, matrix in zip(packed, matrices, strict=True):
            if layer.weight_scale:
                y = matmul.rescaled(g, layer.weight_scale, products[layer])
                products[layer] = y if matrix.bias is None else g.op("add", y, matrix.bias)
        return [
            products[layer] if layer in products else matmul.linear(g, layer, settle(x))
            for layer in layers
        ]

    def _adapted(
        self, g: GraphBuilder, layers: Sequence[nn.Linear], x: Activations
    ) -> list[Matrix]:
        """The packed matrices, with their LoRA terms as a bias, so that the product stays fused.

        A token that uses no adapter has the same bits as in a batch without any.
        """
        matrices = self._matrices(g, layers)
        if not g.terms:
            return matrices
        terms = [(n, t) for n, layer in enumerate(layers) for t in g.terms.get(layer.weight, ())]
        if not terms:
            return matrices
        lows = self._products.project(g, x, [self._matrix(g, term.a) for _, term in terms])
        added: dict[int, Handle] = {}
        for (n, term), low in zip(terms, lows, strict=True):
            added[n] = self._products.scaled(
                g,
                Activations(node=low, rows=x.rows),
                self._matrix(g, term.b),
                g.factors(term, x.rows),
                residual=added.get(n),
            )
        for n, rows in added.items():
            bias = rows if matrices[n].bias is None else g.op("add", rows, matrices[n].bias)
            matrices[n] = replace(matrices[n], bias=bias, bias_by_row=True)
        return matrices

    def _matrices(self, g: GraphBuilder, layers: Sequence[Any]) -> list[Matrix]:
        """The layers' weights if all are packed, and otherwise none."""
        if not all(layer.weight in self._packed for layer in layers):
            return []
        return [
            self._matrix(g, layer.weight, layer.bias if isinstance(layer, nn.Linear) else None)
            for layer in layers
        ]

    def _matrix(self, g: GraphBuilder, weight: nn.Weight, bias: nn.Weight | None = None) -> Matrix:
        *_, rows, columns = weight.shape
        if (first := g.first_rows.get(weight)) and weight not in g.terms:
            rows = min(rows, first + -first % self._products.panel)
        kind, biases = self._packed[weight], bias and g.stored(bias)
        return Matrix(node=g.stored(weight), type=kind, rows=rows, columns=columns, bias=biases)


def _activations(g: GraphBuilder, x: Any, rows: int) -> Activations:
    if isinstance(x, Deferred) and x.node.op is weighted_rms_norm:
        norm: nn.RMSNorm = x.node.subject
        weight = g.stored(norm.weight)
        return Activations(node=x.inputs[0], rows=rows, norm=weight, epsilon=norm.epsilon)
    return Activations(node=settle(x), rows=rows)


def _routed(
    g: GraphBuilder, node: Tensor, x: Any, chosen: Handle, stream: Stream | None
) -> tuple[Activations, Choices]:
    tokens, used, _ = node.shape
    rows = tokens * used if len(node.inputs[0].shape) == 3 else tokens
    if (key := (_routed, chosen, stream)) not in g.shared:
        dense = g.reshape(chosen, (tokens, used))  # Kernels take no strides.
        if stream:  # The kernels take each chosen expert's slot for its number.
            dense = g.custom(g.stored(stream), None, [dense], (tokens, used), "I32")
        g.shared[key] = dense
    return _activations(g, x, rows), Choices(node=g.shared[key], count=tokens * used)
