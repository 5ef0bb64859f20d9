"""Whether experts are streamed from the file, and how many slots their layers get."""

import dataclasses

from ... import nn
from ...config.options import LoadOptions
from ..loading.weights import Placement, Stream, resident_bytes
from .devices import Machine
from .partition import ModelPartition

# Shares of the free memory: above the first, weights are streamed, and then take the second.
# The rest is for the KV cache, for reading the file and for the system.
_MAX_SHARE, _STREAMED_SHARE = 0.9, 0.8


def streamed(
    placements: dict[nn.Weight, Placement],
    parts: ModelPartition,
    machine: Machine,
    options: LoadOptions,
) -> dict[nn.Weight, Placement]:
    """The placements, with a `Stream` for the repacked experts if they exceed their memory."""
    layers: dict[str, list[nn.Weight]] = {}  # The matrices that one router chooses among.
    for module, path in parts.paths.items():
        if isinstance(module, nn.Experts) and module.weight and placements[module.weight].panel:
            layers.setdefault(path.rstrip(".").rpartition(".")[0], []).append(module.weight)
    experts = sum(placements[weight].nbytes for own in layers.values() for weight in own)
    held = resident_bytes(placements.values())
    if options.expert_cache is not None:
        room = float(options.expert_cache << 20)
    elif machine.free is not None and held > _MAX_SHARE * machine.free:
        room = _STREAMED_SHARE * machine.free - (held - experts)
    else:
        return placements

    pools: dict[object, list[str]] = {}
    for name, own in layers.items():
        pools.setdefault(tuple((placements[w].packed_type, w.shape) for w in own), []).append(name)
    streams: dict[nn.Weight, Stream] = {}
    for pool, names in enumerate(pools.values()):
        count = layers[names[0]][0].shape[0]
        # Two whole layers can be in transit. See `ExpertSlots`.
        slots = max(2 * count, int(len(names) * count * room / experts))
        if slots >= len(names) * count:
            continue
        each, spare = divmod(slots, len(names))
        for at, name in enumerate(names):
            stream = Stream(name, pool, each + 1 if at < spare else each)
            streams |= dict.fromkeys(layers[name], stream)
    return {w: dataclasses.replace(p, stream=streams.get(w)) for w, p in placements.items()}
