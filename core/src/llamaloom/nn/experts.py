"""The operations of a mixture of experts."""

from .functions import gated
from .layers import Scalable
from .tensor import Operation, Tensor, Weight, require


def _by_expert(x: Tensor, chosen: Tensor, layer: "Experts", *_: "Experts") -> tuple[int, ...]:
    return (*chosen.shape, layer.outputs)


# The runtime lowers these, in the forms that each kind of device fuses.
product = Operation("experts", _by_expert, row_wise=True, uses_matrices=True)
gate_product = Operation("expert_gate", _by_expert, row_wise=True, uses_matrices=True)
scales = Operation("expert_scales", lambda chosen, _: (*chosen.shape, 1), row_wise=True)
add_bias = Operation("expert_bias", row_wise=True)
top_k = Operation("choose", lambda x, used: (x.shape[0], used), row_wise=True, integers=True)
mask_groups = Operation("best_groups", row_wise=True)
gather = Operation("pick", lambda scores, chosen, *_: chosen.shape, row_wise=True)
weighted_sum = Operation("blend", lambda each, _: each.shape[::2], row_wise=True)


class Experts(Scalable):
    """A linear layer for each expert, with a bias and a scale if the file has them."""

    def __init__(self, count: int, inputs: int, outputs: int) -> None:
        self.count, self.inputs, self.outputs = count, inputs, outputs
        self.weight = Weight(count, outputs, inputs)
        self.bias: Weight | None = Weight(count, outputs, optional=True, exact=True)
        self.scale: Weight | None = Weight(count, optional=True)

    def __call__(self, x: Tensor, chosen: Tensor) -> Tensor:
        """(tokens, used, outputs), from an input for each token or for each of its experts."""
        fits = x.shape in ((chosen.shape[0], self.inputs), (*chosen.shape, self.inputs))
        require(fits and self.serves(chosen), f"the experts {self.weight.shape}", x, chosen)
        y = product(x, chosen, self)
        if self.scale and not self.weight_scale:
            y = y * scales(chosen, self.scale)
        return add_bias(y, self.bias, chosen) if self.bias else y

    def serves(self, chosen: Tensor) -> bool:
        return chosen.op is top_k and chosen.inputs[0].shape[1] == self.count


def choose(scores: Tensor, used: int) -> Tensor:
    """The indices of each token's top `used` experts."""
    require(len(scores.shape) == 2 and 0 < used <= scores.shape[1], f"a choice of {used}", scores)
    return top_k(scores, used)


def best_groups(scores: Tensor, *, groups: int, used: int, counted: int) -> Tensor:
    """Rules out all but `used` groups, by the sum of each group's `counted` best scores."""
    fits = len(scores.shape) == 2 and 0 < used <= groups and scores.shape[1] % groups == 0
    require(fits and 0 < counted <= scores.shape[1] // groups, f"{used} of {groups} groups", scores)
    return mask_groups(scores, groups, used, counted)


def pick(scores: Tensor, chosen: Tensor, *, normalize: bool = False, scale: float = 1) -> Tensor:
    """The scores of the chosen experts, times `scale`. `normalize` first makes them add up to 1."""
    fits = chosen.op is top_k and scores.shape == chosen.inputs[0].shape
    require(fits, "a pick of scores", scores, chosen)
    return gather(scores, chosen, normalize, scale)


def blend(each: Tensor, shares: Tensor) -> Tensor:
    """The weighted sum of each token's experts' results."""
    require(len(each.shape) == 3 and each.shape[:2] == shares.shape, "a blend", each, shares)
    return weighted_sum(each, shares)


def expert_gate(x: Tensor, chosen: Tensor, gate: Experts, up: Experts) -> Tensor:
    """silu(gate(x)) * up(x), which a backend may compute in one pass."""
    fits = x.shape == (chosen.shape[0], gate.inputs) and gate.weight.shape == up.weight.shape
    require(fits and gate.serves(chosen), f"a gate of the experts {gate.weight.shape}", x, chosen)
    if gate.bias or gate.scale or up.bias or up.scale:
        return gated(gate(x, chosen), up(x, chosen))
    return gate_product(x, chosen, gate, up)
