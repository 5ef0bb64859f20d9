"""The plan that the load-time scheduler makes, and the memory use that follows from it.

A plan is a value: it holds no open file, connection or memory, and stays valid after they close.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import nn
from ...ggml.arena import Shape
from ...ggml.devices import Device
from ...ggml.tensor_parallel import TensorParallelGroup
from ...ggml.types import TensorType
from ...hookspecs.kernels import Products
from ..attention.base import AttentionBackend
from ..graph.tracing import ModelSignature
from ..loading.weights import Placement
from .partition import ModelPartition


class TensorSpec(NamedTuple):
    """The name, type and shape of a tensor that is yet to be allocated."""

    name: str
    type: TensorType
    shape: Shape


class MemoryUsage(NamedTuple):
    """The bytes on one device. Recurrent states count as KV cache."""

    weights: int
    kv_cache: int
    compute_buffers: int

    @property
    def total(self) -> int:
        return sum(self)


class CacheUnits(NamedTuple):
    """The bytes of one KV page, sliding window page and recurrent state, over all layers."""

    page: int = 0
    window_page: int = 0
    state: int = 0


class ModelTraits(NamedTuple):
    """The facts about a model that scheduling its requests depends on."""

    architecture: str
    config: Any
    causal: bool
    """If not, a sequence must run in one step, and its prefix cannot be reused."""
    start_token: int | None = None
    """The first token of an encoder-decoder's decoder."""
    short_rope_limit: int = 0
    """The longest text that takes LongRoPE's short factors, or 0 if the model has none."""

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether this is an encoder-decoder, whose encoder reads each prompt in one step."""
        return self.start_token is not None

    @property
    def decoder_only(self) -> bool:
        return self.causal and not self.is_encoder_decoder


@dataclass(frozen=True)
class WeightPlan:
    """Each weight's device and layout."""

    parts: ModelPartition
    layer_devices: Sequence[Device]
    """The device of each of `parts.layers`."""
    placements: Mapping[nn.Weight, Placement]
    adapters: Sequence[Mapping[nn.Weight, Placement]]
    """The placements of each LoRA adapter's matrices."""
    products: Products | None
    """The kernels for the weights that are packed in panels."""
    offload_device: Device | None
    """The device that runs large batches on the `offloaded` weights, which are on the host."""
    offloaded: frozenset[nn.Weight]
    row_shares: Mapping[Device, float]
    """Each device's share of a weight that is placed `by_rows`."""
    exact_sums: frozenset[nn.Weight]
    """The weights whose device would accumulate their products in F16, unless told not to."""
    mlock: bool

    @property
    def streams(self) -> list[Placement]:
        """The experts that are read from the file as they are chosen."""
        return [p for p in self.placements.values() if p.stream]

    @functools.cached_property
    def all_placements(self) -> dict[nn.Weight, Placement]:
        return {w: p for each in (self.placements, *self.adapters) for w, p in each.items()}


@dataclass(frozen=True)
class KVCachePlan:
    """The devices, layout and size of the KV cache and the recurrent states."""

    attention: AttentionBackend
    """The last layer's backend. All have the same KV cache types."""
    attentions: Mapping[nn.Attention, AttentionBackend] = field(default_factory=dict)
    devices: Mapping[nn.Module, Device] = field(default_factory=dict)
    """The device on which each attention or recurrent layer runs, and keeps its cache."""
    tensors: Mapping[nn.Module, Sequence[TensorSpec]] = field(default_factory=dict)
    draft_layers: frozenset[nn.Attention] = frozenset()
    """The draft head's layers, which no result depends on."""
    cells: int = 0
    """The tokens that it holds, over all sequences."""
    window: int = 0
    """The largest sliding window, if such layers have a KV pool of their own, or else 0."""
    window_cells: int = 0
    states: int = 0
    """The recurrent states that it holds, or 0 if the model has none."""
    running_states: int = 0
    """Those of them that the prefix cache cannot count on."""
    swap_states: int = 0
    """The cached recurrent states that host memory holds, beside those on a GPU."""
    swap_pages: int = 0
    """The same for pages of sliding windows."""
    prefix_cache_bytes: int = 0
    """The most that the prefix cache may keep, over all pools."""
    keeps_longest: bool = False
    """Whether it may keep as many pages more as the longest sequence so far has had."""
    units: CacheUnits = field(default_factory=CacheUnits)

    @property
    def swap_bytes(self) -> int:
        return self.swap_states * self.units.state + self.swap_pages * self.units.window_page

    def cells_of(self, attention: AttentionBackend) -> int:
        return self.window_cells if attention.windowed else self.cells


class Threads(NamedTuple):
    """The CPU's threads for a step of one token and for a larger one, and their NUMA strategy."""

    decode: int
    prefill: int
    numa: str | None
    adaptive: bool
    """Whether fewer run while other programs keep CPUs busy."""


class Notes(NamedTuple):
    """What a user is told about a plan."""

    reasons: Sequence[str] = ()
    warnings: Sequence[str] = ()
    remedies: Sequence[str] = ()
    """What they could change, should it not fit."""


@dataclass(frozen=True)
class Plan:
    """The load-time scheduler's decisions, for a language model or a vision encoder."""

    model: ModelTraits
    signature: ModelSignature
    weights: WeightPlan
    kv_cache: KVCachePlan
    cpu: Device
    threads: Threads
    context: int
    """The most tokens in one sequence."""
    max_batch_tokens: int
    """The most tokens in one step."""
    max_sequences: int = 1
    """The most sequences that run together."""
    gpu_top_k: int = 0
    """The size of the top-k that the output's GPU can compute, or 0 if it cannot."""
    compute_buffers: Mapping[Device, int] = field(default_factory=dict)
    """Their bytes, which are measured only where a GPU is in use."""
    companions: Mapping[str, Mapping[Device, MemoryUsage]] = field(default_factory=dict)
    """The memory that fitting left for the vision encoder and the draft model, by those names."""
    notes: Notes = field(default_factory=Notes)

    @functools.cached_property
    def devices(self) -> list[Device]:
        """The devices in use, by preference. The CPU is always the last."""
        holders = (p.device for p in self.weights.placements.values())
        used = [self.weights.offload_device, *holders, *self.kv_cache.devices.values()]
        return [d for d in dict.fromkeys(used) if d and not d.is_cpu] + [self.cpu]

    @property
    def uses_gpus(self) -> bool:
        return any(device.has_memory for device in self.devices)

    @property
    def tensor_parallel(self) -> bool:
        return any(isinstance(device, TensorParallelGroup) for device in self.devices)

    @property
    def continues_text(self) -> bool:
        return self.model.decoder_only and "logits" in self.signature.shapes

    def usage(self) -> dict[Device, MemoryUsage]:
        """The memory use of each physical device, and so of a tensor-parallel group's members."""
        weights, kv_cache, buffers = Counter[Device](), Counter[Device](), Counter[Device]()
        for p in dict.fromkeys(p for p in self.weights.all_placements.values() if not p.on_disk):
            spec = TensorSpec(p.tensor.name, p.type, p.stored_shape)
            rows = self.weights.row_shares if p.by_rows else {}
            weights.update(_bytes_by_device(spec, p.device or self.cpu, rows))
        for layer, specs in self.kv_cache.tensors.items():
            for spec in specs:
                kv_cache.update(_bytes_by_device(spec, self.kv_cache.devices[layer], {}))
        kv_cache[self.cpu] += self.kv_cache.swap_bytes
        for device, size in self.compute_buffers.items():
            buffers.update(dict.fromkeys(members(device), size))
        devices = sorted(weights + kv_cache + buffers, key=lambda device: device.is_cpu)
        return {d: MemoryUsage(weights[d], kv_cache[d], buffers[d]) for d in devices}

    def where(self) -> str:
        """A short description of the devices, for the log."""
        if self.devices == [self.cpu]:
            return self.cpu.name
        counts, placements = Counter(self.weights.layer_devices), self.weights.placements
        places = [f"{d.name} ({n} layer{'s' * (n > 1)})" for d, n in counts.items()]
        on_host = any(not placements[weight].device for weight in self.weights.parts.products)
        if on_host and self.cpu not in counts:
            places.append(f"{self.cpu.name} (some weights)")
        places += [d.name for d in self.devices[:-1] if d not in counts]
        return ", ".join(places)


def members(device: Device) -> tuple[Device, ...]:
    return device.members if isinstance(device, TensorParallelGroup) else (device,)


def _bytes_by_device(
    spec: TensorSpec, device: Device, row_shares: Mapping[Device, float]
) -> dict[Device, int]:
    shares = row_shares or dict.fromkeys(members(device), 1)
    if isinstance(device, TensorParallelGroup) and (cut := device.cuts.get(spec.name)):
        shares = {d: n / sum(cut.sizes) for d, n in zip(device.members, cut.sizes, strict=True)}
    return {d: round(share * spec.type.nbytes(spec.shape)) for d, share in shares.items()}
