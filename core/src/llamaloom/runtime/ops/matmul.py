"""Lowers a layer's matrix product to ggml's, with its precision, its scale and its LoRA terms."""

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import TYPES_BY_NAME
from ...nn import Tensor
from ..graph.builder import GraphBuilder

_NVFP4 = TYPES_BY_NAME["NVFP4"].id
_MAX_ROUTED_VECTORS = 8  # The most tokens that CUDA's matrix-vector kernel for experts takes.


def product(
    g: GraphBuilder, layer: nn.Linear | nn.Experts | nn.HeadLinear, x: Handle, *chosen: Handle
) -> Handle:
    """The layer's result without its bias. For experts, give `chosen`."""
    weight, matrix = layer.weight, g.stored(layer.weight)
    scale = None if isinstance(layer, nn.HeadLinear) else layer.weight_scale
    result = g.op("mul_mat_id" if chosen else "mul_mat", matrix, x, *chosen)
    if g.on_gpus:
        _keep_shared_input(g, x, routed=bool(chosen))
    if layer.accumulator == "f32" or weight in g.exact_sums:
        g.accumulating(result, "f32")
    elif layer.accumulator == "bf16" or scale or matrix.type == _NVFP4:
        # Before their scale, the values are so large that sums in F16 would overflow.
        g.accumulating(result, "bf16")
    if not layer.four_bit_activations:
        g.forbid_four_bit_activations(result)
    return adapted(g, weight, rescaled(g, scale, result, *chosen), x, *chosen)


def _keep_shared_input(g: GraphBuilder, x: Handle, *, routed: bool) -> None:
    """CUDA fuses a gate's two products only if the result does not take their input's memory.

    It sees to that itself for a prompt. Here the input of a few tokens is never freed.
    """
    if x.ne[2] <= _MAX_ROUTED_VECTORS if routed else x.ne[1] == 1:
        if (key := (_keep_shared_input, x)) in g.shared:
            g.kept.append(x)
        g.shared[key] = x


def linear(g: GraphBuilder, layer: nn.Linear, x: Handle) -> Handle:
    y = product(g, layer, x)
    return y if layer.bias is None else g.op("add", y, g.stored(layer.bias))


def rescaled(g: GraphBuilder, scale: nn.Weight | None, product: Handle, *chosen: Handle) -> Handle:
    """A product times its layer's `weight_scale`, if it has one. For experts, give `chosen`."""
    if scale is None:
        return product
    return g.op(
        "mul", product, of_experts(g, g.stored(scale), *chosen) if chosen else g.stored(scale)
    )


def of_experts(g: GraphBuilder, scales: Handle, chosen: Handle) -> Handle:
    """The scale of each chosen expert, as (tokens, used, 1). CUDA fuses it in this form."""
    count, tokens = scales.ne[0], chosen.ne[1]
    table = g.op("repeat_4d", g.reshape(scales, (count, 1)), 1, count, tokens, 1)
    return g.op("get_rows", table, chosen)


def adapted(
    g: GraphBuilder, weight: nn.Weight, product: Handle, x: Handle, *chosen: Handle
) -> Handle:
    """A product plus its LoRA terms. For experts, give `chosen`, with the tokens outermost."""
    op, rows = ("mul_mat_id", x.ne[2]) if chosen else ("mul_mat", x.ne[1])
    for term in g.terms.get(weight, ()):
        factors = g.factors(term, rows)
        low = g.accumulating(g.op(op, g.stored(term.a), x, *chosen), "f32")
        low = g.op("mul", low, g.reshape(factors, (rows, 1, 1)) if chosen else factors)
        added = g.accumulating(g.op(op, g.stored(term.b), low, *chosen), "f32")
        product = g.op("add", product, added)
    return product


def adapted_rows(g: GraphBuilder, node: Tensor, rows: Handle, numbers: Handle) -> Handle:
    """Embedding rows plus their LoRA terms."""
    for term in g.terms.get(node.subject.weight, ()):
        low = g.op("get_rows", g.stored(term.a), numbers)
        low = g.op("mul", low, g.factors(term, node.shape[0]))
        rows = g.op("add", rows, g.product_in_f32(g.stored(term.b), low))
    return rows
