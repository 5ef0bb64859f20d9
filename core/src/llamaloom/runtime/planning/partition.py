"""Divides a model into the parts that go to a device together."""

import re
from dataclasses import dataclass, field

from ... import nn
from ..graph.tracing import trace

_IN_A_LIST = re.compile(r"(?:\w+\.)+?\d+\.")


@dataclass
class Layer:
    """The unit of offload: a block of the model, or all that follows the last block."""

    name: str
    weights: list[nn.Weight] = field(default_factory=list)
    stateful: list[nn.Attention | nn.Recurrent] = field(default_factory=list)


@dataclass(frozen=True)
class ModelPartition:
    """A model's weights and modules, grouped by how they are placed."""

    layers: list[Layer]
    """The last is the output layer, as llama.cpp counts."""
    tables: list[nn.Weight]
    """Embedding tables. Looking a row up is no work, so they stay on the host."""
    shared: list[nn.Weight]
    """The weights that all blocks use."""
    products: set[nn.Weight]
    """The weights of matrix products."""
    experts: set[nn.Weight]
    paths: dict[nn.Module, str]
    by_head: set[nn.Weight] = field(default_factory=set)
    """Those of `HeadLinear`. A backend's kernels take them as experts, and ggml's as a batch."""


def divide(model: nn.Model) -> ModelPartition:
    layers: dict[str, Layer] = {}
    first, output = Layer(""), Layer("output")
    parts = ModelPartition([], [], [], set(), set(), {})
    for path, module in model.modules():
        if parts.paths.setdefault(module, path) != path:
            continue
        if block := _IN_A_LIST.match(path):
            name = block[0].removesuffix(".")
            layer = layers.setdefault(name, Layer(name) if layers else first)
            layer.name = name
        else:
            layer = output if layers else first
        weights = [value for value in vars(module).values() if isinstance(value, nn.Weight)]
        if isinstance(module, nn.Embedding | nn.NGramEmbedding):
            parts.tables.extend(weights)
        elif isinstance(module, nn.Rope) and not block:
            parts.shared.extend(weights)
        else:
            layer.weights.extend(weights)
        if isinstance(module, nn.Attention | nn.Recurrent):
            layer.stateful.append(module)
        if isinstance(module, nn.Linear | nn.Experts) and module.weight:  # Some are optional.
            parts.products.add(module.weight)
        if isinstance(module, nn.Experts) and module.weight:
            parts.experts.add(module.weight)
        if isinstance(module, nn.HeadLinear):
            parts.by_head.add(module.weight)
    if not layers:
        output.weights, output.stateful = first.weights, first.stateful
    parts.layers.extend([*layers.values(), output])
    return parts


def batch_shares(model: nn.Model, result: str) -> dict[nn.Weight, float]:
    """For each matrix that a whole prefill goes through, the share of it that one token uses."""
    shares = {}
    for node in trace(model, [result], tokens=2, outputs=1).operations:
        if node.shape[0] == 2:
            for layer in subjects(node):
                if isinstance(layer, nn.Experts):
                    shares[layer.weight] = node.shape[1] / layer.count
                elif isinstance(layer, nn.Linear):
                    shares[layer.weight] = 1.0
    return shares


def subjects(node: nn.Tensor) -> list[nn.Module | nn.Weight]:
    """The layers and weights that an operation works with."""
    given = node.subject if isinstance(node.subject, tuple | list) else [node.subject]
    return [subject for subject in given if isinstance(subject, nn.Module | nn.Weight)]
