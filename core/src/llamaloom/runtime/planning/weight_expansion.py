"""Whether grid-quantized weights are expanded at load, which trades memory for speed."""

import dataclasses
from collections.abc import Iterable

from ... import nn
from ...config.options import LoadOptions
from ...hookspecs.kernels import Products
from ..loading.weights import Placement
from .devices import Machine

_AMPLE_SHARE = 0.5  # Of the free memory. The rest is for the KV cache and for other programs.


def expanded(
    placements: dict[nn.Weight, Placement],
    tables: Iterable[nn.Weight],
    products: Products | None,
    machine: Machine,
    options: LoadOptions,
) -> dict[nn.Weight, Placement]:
    """The placements with all that can be expanded, or as they are. `tables` are looked up."""
    if not products or options.expand_weights is False:
        return placements
    looked_up = {weight.name for weight in tables}
    larger = placements | {
        weight: dataclasses.replace(p, expanded=products.expanded(p.tensor.type))
        for weight, p in placements.items()
        if p.panel and weight.name not in looked_up
    }
    needed = sum(p.nbytes for p in set(larger.values()) if p.in_host_memory)
    ample = machine.free is not None and needed <= _AMPLE_SHARE * machine.free
    return larger if options.expand_weights or ample else placements
