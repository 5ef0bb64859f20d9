"""Lowers a mixture of experts to ggml's operations.

CUDA and Metal run a whole router as one kernel, and the weighted sum as another. They match exact
runs of nodes, so even a reshape that changes nothing has its place here.
"""

import functools
import math
from collections.abc import Callable

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import F32
from ...nn import Operation, Tensor, experts
from ..graph.builder import GraphBuilder
from .matmul import of_experts, product

_MAX_ADDED_EXPERTS = 32
_TINY = 1e-20


def by_token(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    """The input of some experts, with a row for all of a token's choices or for each.

    CUDA fuses a gate with its up projection only if both read the very same node.
    """
    if (key := (by_token, x)) not in g.shared:
        tokens, *used, width = node.inputs[0].shape
        g.shared[key] = g.reshape(x, (tokens, math.prod(used), width))
    return g.shared[key]


def expert_product(
    g: GraphBuilder, node: Tensor, layer: nn.Experts, x: Handle, chosen: Handle
) -> Handle:
    return product(g, layer, by_token(g, node, x), chosen)


def _gate(g: GraphBuilder, node: Tensor, x: Handle, chosen: Handle) -> Handle:
    both = (expert_product(g, node, layer, x, chosen) for layer in node.subject)
    return g.op("swiglu_split", *both)


def _scales(g: GraphBuilder, node: Tensor, chosen: Handle, scales: Handle) -> Handle:
    if node.shape[0] > 1:
        return of_experts(g, scales, chosen)
    return g.op("get_rows", g.reshape(scales, (scales.ne[0], 1)), chosen)


def _choose(g: GraphBuilder, node: Tensor, scores: Handle) -> Handle:
    """The first columns of each sorted row, which unlike other results are not contiguous."""
    return g.op("argsort_top_k", scores, node.shape[1])


def _pick(g: GraphBuilder, node: Tensor, scores: Handle, chosen: Handle) -> Handle:
    normalize, scale = node.subject
    shares = g.op("get_rows", g.reshape(scores, (*node.inputs[0].shape, 1)), chosen)
    if normalize:
        rows = g.reshape(shares, node.shape)
        total = g.op("sum_rows", rows)
        if g.on_gpus:  # CUDA fuses only this guard against a total of zero.
            total = g.op("clamp", total, _TINY, math.inf)
        else:
            total = g.op("scale_bias", total, 1, _TINY)
        shares = g.reshape(g.op("div", rows, total), (*node.shape, 1))
    if scale != 1:
        shares = g.op("scale", shares, scale)
    g.order(node, shares)  # Or the experts' products would come between the choice and this.
    return g.reshape(shares, node.shape)


def _best_groups(g: GraphBuilder, node: Tensor, scores: Handle) -> Handle:
    (tokens, count), (groups, used, counted) = node.shape, node.subject
    shape = tokens, groups, count // groups
    grouped = g.reshape(scores, shape)
    best = g.op("argsort_top_k", grouped, counted)
    best = g.op("get_rows", g.reshape(grouped, (*shape, 1)), best)
    merits = g.op("sum_rows", g.reshape(best, (tokens, groups, counted)))
    kept = g.op("argsort_top_k", g.reshape(merits, (tokens, groups)), used)
    ruled_out = g.op("fill", grouped, -math.inf)
    return g.reshape(g.op("set_rows", ruled_out, g.op("get_rows", grouped, kept), kept), node.shape)


def _blend(g: GraphBuilder, node: Tensor, each: Handle, shares: Handle) -> Handle:
    tokens, used, width = node.inputs[0].shape
    shares = g.reshape(shares, (tokens, used, 1))
    weighted = g.op("mul", each, shares)
    if used == 1:
        return g.reshape(weighted, node.shape)
    if g.on_gpus and used <= _MAX_ADDED_EXPERTS:  # Metal has no repeat_back.
        parts = [
            g.view(weighted, node.shape, (used * width,), offset=n * width) for n in range(used)
        ]
        total = functools.reduce(functools.partial(g.op, "add"), parts)
        g.order(node, shares, *parts, total)
        return total
    # Sums over the experts.
    return g.reshape(g.op("repeat_back", weighted, g.tensor(F32, (tokens, 1, width))), node.shape)


RULES: dict[Operation, Callable[..., Handle]] = {
    experts.top_k: _choose,
    experts.gate_product: _gate,
    experts.product: lambda g, node, x, chosen: expert_product(g, node, node.subject, x, chosen),
    experts.add_bias: lambda g, node, *inputs: g.op("add_id", *inputs),
    experts.scales: _scales,
    experts.mask_groups: _best_groups,
    experts.gather: _pick,
    experts.weighted_sum: _blend,
}
