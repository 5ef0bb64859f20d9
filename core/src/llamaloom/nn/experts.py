"""Mixture-of-experts layers."""

from .layers import Linear
from .module import Module, Weight
from .tensor import Tensor, require


class Experts(Module):
    """One matrix for each expert."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        self.count, self.inputs, self.outputs = count, inputs, outputs
        self.weight = Weight(count, outputs, inputs)


def gated_experts(
    x: Tensor, router: Linear, gate: Experts, up: Experts, down: Experts, *, used: int
) -> Tensor:
    """The gated MLPs of each token's `used` best experts, mixed by the softmax of their scores."""
    fits = (
        x.shape[1:] == (gate.inputs,)
        and gate.weight.shape == up.weight.shape
        and down.inputs == gate.outputs
        and 0 < used <= router.outputs == gate.count == down.count
    )
    require(fits, f"{used} of the experts {gate.weight.shape} and {down.weight.shape}", x)
    tokens, scores = x.shape[0], router(x)
    chosen = Tensor("choose", (scores,), (tokens, used))
    hidden = Tensor("expert_gate", (x, chosen), (tokens, used, gate.outputs), (gate, up))
    each = Tensor("experts", (hidden, chosen), (tokens, used, down.outputs), down)
    return Tensor("blend", (each, scores, chosen), (tokens, down.outputs))
