"""The layers that model families share."""

from typing import Literal

from .functions import Gating, gated, layer_norm, position_ids, segment_ids, token_ids
from .module import Module, note
from .tensor import ForwardError, Operation, Tensor, Weight, ggml, operation, require

Accumulator = Literal["f16", "bf16", "f32"]
_ACCUMULATORS = "f16", "bf16", "f32"


def _rows(x: Tensor, layer: "Linear", *_: "Linear") -> tuple[int, ...]:
    return x.shape[0], layer.outputs


def _projected(x: Tensor, layers: "tuple[Linear, ...]") -> tuple[int, ...]:
    return x.shape[0], sum([layer.outputs for layer in layers])


def _by_head(x: Tensor, layer: "HeadLinear") -> tuple[int, ...]:
    return x.shape[0], *layer.weight.shape[:2]


# The runtime lowers these, because it knows each matrix's layout and LoRA terms.
embed = Operation("embed", lambda ids, layer: (*ids.shape, layer.weight.shape[1]))
projection = Operation("project", _projected, row_wise=True, uses_matrices=True)
projection_part = Operation("part", lambda whole, n: _rows(whole, whole.subject[n]), row_wise=True)
gate_product = Operation("gate", _rows, row_wise=True, uses_matrices=True)
head_product = Operation("by_head", _by_head, row_wise=True, uses_matrices=True)
shift = Operation("shift")
"""Each token's neighbour at some distance in its text, or zeros beyond the text's ends."""


@operation(row_wise=True)
def weighted_rms_norm(x: Tensor, norm: "RMSNorm") -> Tensor:
    return ggml("mul", ggml("rms_norm", x, norm.epsilon), norm.weight)


class Embedding(Module):
    """An embedding table for tokens, positions or segments. `exact` is as in `Weight`."""

    def __init__(self, rows: int, width: int, *, exact: bool = False) -> None:
        self.weight = Weight(rows, width, exact=exact)

    def __call__(self, numbers: Tensor) -> Tensor:
        fits = numbers.op in (token_ids, position_ids, segment_ids)
        require(fits, "an embedding, which takes a part of the batch,", numbers)
        return embed(numbers, self)


class Bias(Module):
    """A layer that adds a learned bias."""

    def __init__(self, width: int) -> None:
        self.bias = Weight(width)

    def __call__(self, x: Tensor) -> Tensor:
        return x + self.bias


class MatrixLayer(Module):
    """A layer that multiplies by a matrix, which a file may have quantized."""

    four_bit_activations = True
    """Whether a GPU may round its inputs to 4 bits, for FP4 weights. Loading sets it."""
    _accumulator: Accumulator = "f16"

    @property
    def accumulator(self) -> Accumulator:
        """The narrowest type that a GPU may sum its products in. "bf16" has the range of F32."""
        return self._accumulator

    @accumulator.setter
    def accumulator(self, kind: Accumulator) -> None:
        if kind not in _ACCUMULATORS:
            raise ForwardError(f"An accumulator is one of {_ACCUMULATORS}, not {kind!r:.40}.")
        self._accumulator = kind

    def stand_in_for(self, parts: "tuple[MatrixLayer, ...]") -> None:
        """Take the widest accumulator of the layers whose matrices this one holds."""
        kinds = [layer.accumulator for layer in (self, *parts)]
        self.accumulator = max(kinds, key=_ACCUMULATORS.index)


class Scalable(MatrixLayer):
    """A layer whose matrix a file may store divided by a scale."""

    _weight_scale: tuple[Weight, ...] = ()  # A tuple is no part of the tree of modules.

    @property
    def weight_scale(self) -> Weight | None:
        """What its products by the stored matrix are multiplied by. Loading sets it."""
        return self._weight_scale[0] if self._weight_scale else None

    @weight_scale.setter
    def weight_scale(self, scale: Weight) -> None:
        self._weight_scale = (scale,)


class Linear(Scalable):
    """A linear layer: x @ weight.T, plus a bias if the file has one."""

    def __init__(self, inputs: int, outputs: int, *, tied_to: Embedding | None = None) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.weight = Weight(outputs, inputs, tied_to=tied_to.weight if tied_to else None)
        self.bias: Weight | None = Weight(outputs, optional=True)
        self._within: tuple[Stacked, ...] = ()  # A tuple is no part of the tree of modules.

    def __call__(self, x: Tensor) -> Tensor:
        return project(x, self)[0]


class Stacked(Linear):
    """A fused projection, such as QKV, that some files have. Call the parts in either case.

    Declare it before any part that is optional.
    """

    optional = True

    def __init__(self, *parts: Linear) -> None:
        super().__init__(parts[0].inputs, sum(part.outputs for part in parts))
        self._parts = parts

    def found(self) -> None:
        self.stand_in_for(self._parts)
        for part in self._parts:
            vars(part).update(weight=None, optional=False, _within=(self,))


def project(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    """Several projections of one input, which a backend may compute in one pass."""
    for layer in layers:
        if x.shape[1:] != (layer.inputs,):
            require(False, f"a linear layer of {layer.inputs} inputs", x)
    if len(layers) == 1 and not layers[0]._within:
        note(layers[0], result := projection_part(projection(x, layers), 0))
        return (result,)
    stored = tuple({layer._within[0] if layer._within else layer: None for layer in layers})
    whole = projection(x, stored)
    results = {}
    for index, layer in enumerate(stored):
        results[layer] = projection_part(whole, index)
        if isinstance(layer, Stacked) and layer not in layers:
            pieces = results[layer].split(*(part.outputs for part in layer._parts))
            for part, piece in zip(layer._parts, pieces, strict=True):
                results[part] = piece + part.bias if part.bias else piece
    for layer in layers:
        note(layer, results[layer])
    return tuple(results[layer] for layer in layers)


def gated_mlp(
    x: Tensor, gate: Linear, up: Linear, down: Linear, activation: Gating = "silu"
) -> Tensor:
    """down(activation(gate(x)) * up(x))."""
    if activation != "silu" or gate._within:
        gates, ups = project(x, gate, up)
        return down(gated(gates, ups, activation))
    fits = x.shape[1:] == (gate.inputs,) and gate.weight.shape == up.weight.shape
    require(fits, f"a gate of {gate.weight.shape} with an up projection of {up.weight.shape}", x)
    return down(gate_product(x, gate, up))


class HeadLinear(MatrixLayer):
    """A linear layer with a matrix for each head."""

    def __init__(self, heads: int, inputs: int, outputs: int) -> None:
        self.weight = Weight(heads, outputs, inputs)

    def __call__(self, x: Tensor) -> Tensor:
        heads, _, inputs = self.weight.shape
        require(x.shape[1:] == (heads, inputs), f"{heads} matrices of {inputs} inputs", x)
        return head_product(x, self)


class CenteredConvolution(Module):
    """An encoder's depthwise convolution over the `size` tokens around each token.

    Beyond the ends of a text there are zeros.
    """

    def __init__(self, width: int, size: int) -> None:
        self.weight = Weight(width, size, exact=True)
        self.bias: Weight | None = Weight(width, optional=True)

    def __call__(self, x: Tensor) -> Tensor:
        width, size = self.weight.shape
        fits = x.shape[1:] == (width,) and size % 2 == 1
        require(fits, f"a centered convolution of {width} by {size}", x)
        columns = self.weight.mT
        taps = [shift(x, tap - size // 2) * columns[tap] for tap in range(size)]
        mixed = sum(taps[1:], taps[0])
        return mixed + self.bias if self.bias else mixed


class Scale(Module):
    """A layer that multiplies elementwise by a learned weight."""

    def __init__(self, *shape: int) -> None:
        self.weight = Weight(*shape, exact=True)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.weight


class RMSNorm(Module):
    """Root-mean-square normalization of the last axis, times a learned weight."""

    def __init__(self, width: int, epsilon: float) -> None:
        self.weight = Weight(width)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        fits = len(x.shape) > 1 and x.shape[-1:] == self.weight.shape
        require(fits, f"a norm of width {self.weight.shape[0]}", x)
        return weighted_rms_norm(x, self)


class LayerNorm(Module):
    """Layer normalization of the last axis. With `heads`, each has its own weights."""

    def __init__(self, width: int, epsilon: float, *, heads: int = 0) -> None:
        self.weight = Weight(heads, width, exact=True) if heads else Weight(width)
        self.bias: Weight | None = Weight(width, optional=True)
        self.epsilon = epsilon

    def __call__(self, x: Tensor) -> Tensor:
        scaled = layer_norm(x, self.epsilon) * self.weight
        return scaled + self.bias if self.bias else scaled
