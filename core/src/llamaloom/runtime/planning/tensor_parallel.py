"""Tensor parallelism: shards a model's tensors among devices that run each layer together.

Each device has some of the heads and some of the MLP's hidden values, so a layer needs only two
sums across devices. ggml aborts on a graph that it cannot follow, so only known patterns are cut.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ... import nn
from ...errors import UnsupportedError
from ...ggml.tensor_parallel import Cut
from ...modelfile import ModelFile
from ...nn.attention import attend
from ...nn.layers import gate_product, projection, projection_part, weighted_rms_norm
from ...nn.rope import rotation
from ...nn.tensor import reshape_rows
from ..graph.tracing import trace

_INPUTS, _OUTPUTS = 0, 1  # A matrix's axes, as ggml counts them.
_MIN_RUN = 32


def cut_tensors(
    model: nn.Model,
    file: ModelFile,
    paths: Mapping[nn.Module, str],
    shares: Sequence[float],
    *,
    result: str,
) -> dict[str, Cut]:
    if any(isinstance(module, nn.Recurrent | nn.Experts) for module in paths):
        raise _unsupported("the model has recurrent layers or experts")
    if any(isinstance(module, nn.SparseAttention) for module in paths):
        raise _unsupported("its attention is sparse")
    traced = trace(model, [result], tokens=2, outputs=2)
    readers: dict[nn.Tensor, list[nn.Tensor]] = defaultdict(list)
    for node in traced.operations:
        for source in node.inputs:
            readers[source].append(node)
    cuts: dict[str, Cut] = {}

    def cut_outputs(layer: nn.Linear, sizes: tuple[int, ...]) -> None:
        cuts[layer.weight.name] = Cut(_OUTPUTS, sizes)
        if layer.bias:
            cuts[layer.bias.name] = Cut(0, sizes)

    def block(layer: nn.Linear) -> int:
        return file.tensors[layer.weight.name].type.block

    for node in traced.operations:
        if node.op is attend:
            (layer, sinks), (q, cached) = node.subject, node.inputs
            sources = [_projection_of(x, readers) for x in (q, *cached.inputs)]
            after = _only_reader(node, readers)
            unusual = sinks or layer.alibi or layer.sees or layer.value_size != layer.head_size
            if unusual or after is None or None in sources:
                raise _unsupported("its attention is not between four plain projections")
            group = layer.heads // layer.kv_heads * layer.head_size
            run = block(after) // math.gcd(group, block(after))
            heads = _apportion(layer.kv_heads, run, shares, "key heads")
            wide, narrow = (tuple(n * size for n in heads) for size in (group, layer.head_size))
            for before, sizes in zip(filter(None, sources), (wide, narrow, narrow), strict=True):
                cut_outputs(before, sizes)
            cuts[after.weight.name] = Cut(_INPUTS, wide)
            cuts |= {f"{paths[layer]}{number}": Cut(0, narrow) for number in range(2)}
        elif node.op is gate_product and (after := _only_reader(node, readers)):
            sizes = _apportion(after.inputs, max(block(after), _MIN_RUN), shares, "MLP values")
            for before in node.subject:
                cut_outputs(before, sizes)
            cuts[after.weight.name] = Cut(_INPUTS, sizes)
    if result == "logits" and (last := _projection_of(traced.results[0], readers)):
        cut_outputs(last, _apportion(last.outputs, 1, shares, "tokens"))
    return cuts


def _projection_of(
    node: nn.Tensor, readers: Mapping[nn.Tensor, list[nn.Tensor]]
) -> nn.Linear | None:
    """The projection that made a node, if all since was done head by head, for no other use."""
    while len(readers[node]) <= 1:
        if node.op is projection_part:
            layer: nn.Linear = node.inputs[0].subject[node.subject]
            return layer
        if node.op not in (rotation, reshape_rows, weighted_rms_norm) or len(node.shape) != 3:
            break
        node = node.inputs[0]
    return None


def _only_reader(node: nn.Tensor, readers: Mapping[nn.Tensor, list[nn.Tensor]]) -> nn.Linear | None:
    match readers[node]:
        case [reader] if reader.op is projection and len(reader.subject) == 1:
            layer: nn.Linear = reader.subject[0]
            return layer
    return None


def _apportion(count: int, run: int, shares: Sequence[float], what: str) -> tuple[int, ...]:
    """Divide `count` by the shares, in whole runs, with at least one run for each device."""
    runs, devices = count // run, len(shares)
    if runs < devices:
        raise _unsupported(f"its {count} {what} cannot be divided among {devices} devices")
    ends = [0]
    for number, total in enumerate(itertools.accumulate(shares[:-1]), 1):
        ends.append(
            min(max(round(runs * total / sum(shares)), ends[-1] + 1), runs - devices + number)
        )
    return tuple(b - a for a, b in itertools.pairwise([*(end * run for end in ends), count]))


def _unsupported(cause: str) -> UnsupportedError:
    return UnsupportedError(f"--split-mode tensor is not supported here: {cause}. Use layer.")
