"""Expands an operation into calls of ggml, by tracing the lowering that it was declared with."""

import math
import operator
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np

from ...errors import LlamaloomError
from ...ggml.library import Handle
from ...ggml.types import I32
from ...nn import Operation, Tensor, tensor, vision
from ...nn.tensor import ForwardError
from .builder import GraphBuilder, Slice

_serial = operator.attrgetter("serial")


class Expansion(NamedTuple):
    """The primitives that compute some results from some given tensors."""

    steps: list[tuple[Tensor, tuple[Tensor, ...]]]
    """In order: each primitive with its inputs."""
    results: list[Tensor]

    def build(self, g: GraphBuilder, given: Iterable[tuple[Tensor, Handle]]) -> list[Handle]:
        values = dict(given)
        for node, inputs in self.steps:
            values[node] = PRIMITIVES[node.op](g, node, *(values[x] for x in inputs))
        return [values[result] for result in self.results]


def expand(owner: str, results: Iterable[Tensor], given: Iterable[Tensor]) -> Expansion:
    """Replace each operation between `given` and `results` by its lowering, until none is left."""
    steps: list[tuple[Tensor, tuple[Tensor, ...]]] = []
    lowered = {x: x for x in given}

    def visit(roots: list[Tensor]) -> list[Tensor]:
        for node in ancestors(roots, lowered):
            if node.op in PRIMITIVES:
                steps.append((node, tuple([lowered[x] for x in node.inputs])))
                lowered[node] = node
            elif node.op.lowering:
                result = traced(node.op.name, node.op.lowering, *node.arguments)
                check_shape(f"The lowering of {node.op.name}", result, node.shape)
                [lowered[node]] = visit([result])
            else:
                raise ForwardError(
                    f"{owner} uses {node.op.name}, which only a forward pass can. Compute that "
                    "first, and pass the tensor as an argument."
                )
        return [lowered[root] for root in roots]

    return Expansion(steps, visit(list(results)))


def traced(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a plugin's function, and name it in any error."""
    try:
        return function(*arguments)
    except ForwardError as error:
        raise ForwardError(f"In {name}: {error}") from error
    except LlamaloomError:
        raise
    except Exception as error:
        raise ForwardError(f"{name} failed: {error!r}.") from error


def check_shape(owner: str, result: object, shape: tuple[int, ...]) -> None:
    if not (isinstance(result, Tensor) and result.shape == shape):
        raise ForwardError(f"{owner} gave {result!r:.80}, not a tensor of {shape}.")


def ancestors(roots: Iterable[Tensor], known: Container[Tensor] = ()) -> list[Tensor]:
    """The roots and all that they depend on, in order, as far back as the `known` tensors."""
    found = [node for node in dict.fromkeys(roots) if node not in known]
    seen = set(found)
    for node in found:  # It grows meanwhile.
        for x in node.inputs:
            if x not in seen and x not in known:
                seen.add(x)
                found.append(x)
    return sorted(found, key=_serial)


def _call(g: GraphBuilder, node: Tensor, *inputs: Handle) -> Handle:
    name, numbers = node.arguments[0], node.arguments[1 + len(inputs) :]
    match name:
        case "mul_mat":
            return g.product_in_f32(*inputs)
        case "transpose" if 1 in node.shape[-2:]:
            return g.reshape(inputs[0], node.shape)
        case "transpose":
            return g.reshape(g.op(name, *inputs), node.shape)
        case "rms_norm" | "concat":
            return g.op(name, *map(g.uncopied, inputs), *numbers)
        case "add" | "mul" | "swiglu_split" | "geglu_split" | "geglu_erf_split" | "swiglu_oai":
            return g.op(name, *(g.uncopied(x, dense_axes=1) for x in inputs), *numbers)
        case "get_rows":  # A number beyond the rows would end the process.
            rows = g.op("clamp", inputs[1], 0, node.inputs[0].shape[1] - 1)
            return g.op(name, inputs[0], g.op("cast", rows, I32.id))
        case "gated_delta_net":
            q, k, v = map(g.uncopied, inputs[:3])
            if tuple(q.nb) != tuple(k.nb):  # GPUs read both with the same strides.
                q, k = inputs[:2]
            return g.op(name, q, k, v, *inputs[3:], *numbers or [1])
        case "ssm_scan":
            order = np.arange(node.inputs[0].shape[0], dtype=np.int32)
            rows = g.step_input(f"{len(order)} in order", I32, order.shape, lambda _: order)
            state, x, step, rates, b, c = inputs
            x, b, c = (g.uncopied(one, dense_axes=2) for one in (x, b, c))
            return g.scan(state, x, step, rates, b, c, rows)
    return g.op(name, *inputs, *numbers)


def _view(g: GraphBuilder, node: Tensor, x: Handle) -> Handle:
    _, _, strides, offset = node.arguments
    if not strides and math.prod(node.shape) == math.prod(node.inputs[0].shape):
        return g.reshape(x, node.shape)
    part = g.view(x, node.shape, strides, offset=offset)
    result = g.reshape(part, node.shape)
    if g.reads_strides and len(strides) == 1 and strides[0] > node.shape[1] and node.shape[0] > 1:
        g.slices[result] = Slice(x, node.shape[0], node.shape[1], strides[0], offset)
    return result


PRIMITIVES: dict[Operation, Callable[..., Handle]] = {
    tensor.ggml: _call,
    tensor.strided_view: _view,
    tensor.weight: lambda g, node: g.stored(node.subject),
    tensor.broadcast: lambda g, node, x: g.op("repeat_4d", x, *(*node.shape[::-1], 1, 1, 1)[:4]),
    vision.array_input: lambda g, node: g.constant(f"constant {node.serial}", node.subject),
}
"""The operations that lowerings are made of. Their results are contiguous."""
