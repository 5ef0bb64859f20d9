"""Places each weight and each layer's KV cache, once the layers have their devices."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence

from ... import nn
from ...config.options import LoadOptions
from ...errors import InputError, UnsupportedError, did_you_mean
from ...ggml import probes
from ...ggml.arena import Shape
from ...ggml.devices import Device
from ...ggml.mapped_range import MAPPED_ALIGNMENT
from ...ggml.types import F16, F32, TYPES_BY_NAME, TensorType
from ...hookspecs import Backend
from ...hookspecs.kernels import PagedAttention
from ...modelfile import ModelFile
from ...system import host
from ..attention.base import AttentionBackend, stored
from ..attention.masked import ClampedFlashAttention, FlashAttention, PlainAttention
from ..attention.paged import PagedAttentionBackend
from ..attention.row_lists import RowListAttention
from ..loading.weights import Placement
from ..lora import Adapter
from .auto_fit import OffloadChoice
from .devices import Machine
from .expert_streaming import streamed
from .op_offload import worth_offloading
from .partition import ModelPartition
from .plan import Threads, WeightPlan, members
from .weight_expansion import expanded

_MAX_THREADS = 512  # ggml's limit.
_LATENT_HEAD = 576  # With heads of this size, CUDA and its ports read the values from the keys.
_Sparse = nn.Indexer | nn.SparseAttention


class Placer:
    """Chooses weights' layouts and attention backends, and caches what devices answer to probes."""

    def __init__(
        self,
        file: ModelFile,
        parts: ModelPartition,
        machine: Machine,
        options: LoadOptions,
        *,
        row_shares: Mapping[Device, float],
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self._file, self._parts, self._machine, self._options = file, parts, machine, options
        self._row_shares, self._adapters = row_shares, adapters
        self.batch = min(options.n_batch, options.n_ubatch)
        self.threads = _threads(machine, options)
        backend, features = machine.backends[machine.cpu].backend, machine.cpu.features
        self._products = backend.products(features) if options.kernels and options.repack else None
        self._attention_layers = [m for m in parts.paths if isinstance(m, nn.Attention)]
        self._types = _cache_types(self._attention_layers, options)
        self.attention = functools.cache(self._attention)
        self._has_flash_attention = functools.cache(self._probe_flash_attention)
        self._repacking = functools.cache(probes.repacking_buffer_type)
        self._holds, self._multiplies = map(functools.cache, (probes.holds, probes.multiplies))
        self._takes_batches = functools.cache(
            lambda device, kind, shape: probes.takes_batches(device, kind, shape, self.batch)
        )
        self._stores_rows = functools.cache(probes.stores_rows)
        self._maps = _may_map(file, machine, options)
        self._maps_files = functools.cache(lambda gpu: options.use_mmap and gpu.maps_files())
        self.overrides = _overrides(file, machine, options)

    def offload_device(self) -> Device | None:
        """The device for op offload, which would run large batches on the host's weights."""
        gpus, main = list(self._machine.gpus), self._options.main_gpu
        if self._options.op_offload is False:
            return None
        if self._options.split_mode == "none":
            gpus, main = gpus[main : main + 1], 0
        candidates = filter(None, [*gpus[main : main + 1], *gpus, self._machine.accelerator])
        return next((d for d in candidates if self._takes_batches(d, F16, (256, 256))), None)

    def place(
        self, choice: OffloadChoice, offloader: Device | None, shares: Mapping[nn.Weight, float]
    ) -> tuple[WeightPlan, list[str]]:
        """Place all weights, and say which a GPU refused. See `batch_shares` for `shares`."""
        parts, placements = self._parts, dict[nn.Weight, Placement]()
        on_host, offloaded, refusals = [], set(), []
        for weight, device in self._wanted_devices(choice).items():
            if device and (placement := self._on_device(weight, device)):
                placements[weight] = placement
                continue
            on_host.append(weight)
            if device:
                kind = self._file.tensors[weight.name].type.name
                what = f"{kind} weights of the shape {weight.shape}"
                refusals.append(f"{device.name} cannot use {what}, so they stay on the CPU.")
        matrices = parts.products | parts.by_head
        # A tied embedding is looked up in the backend's own layout, but cannot be in ggml's.
        multiplied = {weight.name for weight in on_host if weight in matrices}
        for weight in on_host:
            quickest = self._on_host(weight, multiplied=weight.name in multiplied)
            plain = Placement(quickest.tensor, weight.shape, mapped=self._maps)
            if (
                offloader
                and weight in shares
                and not weight.exact
                and self._supports_type(offloader, plain.type)
                and self._takes_batches(offloader, plain.type, weight.shape)
                and (quickest == plain or self._prefers_offload(offloader, shares[weight]))
            ):
                offloaded.add(weight)
            placements[weight] = plain if weight in offloaded else quickest
        placements = expanded(
            placements, parts.tables, self._products, self._machine, self._options
        )
        placements = streamed(placements, parts, self._machine, self._options)
        exact_sums = frozenset(
            weight
            for weight, p in placements.items()
            if (device := offloader if weight in offloaded else p.device)
            and self._backend(device).rough_sums
            and p.type.block == 1
        )
        return WeightPlan(
            parts=parts,
            layer_devices=[gpu or self._machine.cpu for gpu in choice.layer_devices],
            placements=placements,
            adapters=[a.place(placements, parts.products, self._products) for a in self._adapters],
            products=self._products,
            offload_device=offloader if offloaded else None,
            offloaded=frozenset(offloaded),
            row_shares=self._row_shares,
            exact_sums=exact_sums,
            mlock=self._options.use_mlock,
        ), refusals

    def _prefers_offload(self, offloader: Device, share: float) -> bool:
        # An accelerator has the same cores and memory to work with as the CPU's kernels.
        return bool(self._options.op_offload) or (
            offloader.has_memory and worth_offloading(share, self.batch, self.threads)
        )

    def _wanted_devices(self, choice: OffloadChoice) -> dict[nn.Weight, Device | None]:
        parts = self._parts
        wanted: dict[nn.Weight, Device | None] = dict.fromkeys(parts.tables)
        wanted |= dict.fromkeys(parts.shared, next(filter(None, choice.layer_devices), None))
        pairs = zip(parts.layers, choice.layer_devices, strict=True)
        for number, (layer, gpu) in enumerate(pairs):
            for weight in layer.weights:
                stays = number < choice.cpu_experts and weight in parts.experts
                wanted[weight] = None if stays else gpu
        return {weight: self.overrides.get(weight.name, gpu) for weight, gpu in wanted.items()}

    def _on_device(self, weight: nn.Weight, device: Device) -> Placement | None:
        tensor, shape = self._file.tensors[weight.name], weight.shape
        as_stored = tensor.type is F32 or not weight.exact
        mapped = as_stored and not tensor.offset % MAPPED_ALIGNMENT and self._maps_files(device)
        placement = Placement(tensor, shape, device=device, mapped=mapped, exact=weight.exact)
        if not self._supports_type(device, placement.type):
            return None
        if weight not in self._parts.products:
            return placement if self._holds(device, placement.type, shape) else None
        if self._row_shares and len(shape) == 2 and weight.name not in self.overrides:
            rows = device.row_buffer_type(self._row_shares)
            if self._multiplies(device, placement.type, shape, rows):
                return Placement(tensor, shape, device=device, buffer_type=rows, exact=weight.exact)
        if members(device)[0].remote and self._options.kernels and self._options.repack:
            placement = dataclasses.replace(placement, packable=not weight.exact)
        return placement if self._multiplies(device, placement.type, shape) else None

    def _supports_type(self, device: Device, kind: TensorType) -> bool:
        return kind.name not in self._backend(device).missing_types

    def _backend(self, device: Device) -> Backend:
        return self._machine.backends[members(device)[0]].backend

    def _on_host(self, weight: nn.Weight, *, multiplied: bool) -> Placement:
        tensor, shape, options = self._file.tensors[weight.name], weight.shape, self._options
        if weight.exact:
            # Touching a small tensor in the file would map its repacked neighbours in again.
            return Placement(tensor, shape, exact=True)
        if self._products and multiplied and self._products.packs(tensor.type):
            return Placement(tensor, shape, panel=self._products.panel)
        repacks = options.repack and weight in self._parts.products
        if repacks and (layout := self._repacking(self._machine.cpu, tensor.type, shape)):
            return Placement(tensor, shape, buffer_type=layout)
        return Placement(tensor, shape, mapped=self._maps, on_disk=self.leaves_on_disk(weight))

    def leaves_on_disk(self, weight: nn.Weight) -> bool:
        """Whether it is a table of which only the rows that tokens look up are ever read."""
        return weight.on_disk and self._maps

    def _attention(self, device: Device, windowed: bool) -> AttentionBackend:
        options, types, layers = self._options, self._types, self._attention_layers
        backend = self._backend(device)
        if options.flash_attn is False or any(layer.bias for layer in layers):
            return PlainAttention(*types, windowed=windowed)
        own = backend.attention(device.features) if options.kernels and device.is_cpu else None
        if own and all(_runs_paged(own, layer, types) for layer in layers):
            return PagedAttentionBackend(own, *types, windowed=windowed)
        needed = options.flash_attn or _quantizes_values(layers, types) or len(members(device)) > 1
        if not (needed or (backend.flash_attention and self._has_flash_attention(device))):
            return PlainAttention(*types, windowed=windowed)
        if backend.clamps_attention:
            return ClampedFlashAttention(*types, windowed=windowed)
        dense = not any(isinstance(layer, _Sparse) for layer in layers)
        lists = dense and options.kv_rows and self._has_flash_attention(device, row_lists=True)
        return (RowListAttention if lists else FlashAttention)(*types, windowed=windowed)

    def _probe_flash_attention(self, device: Device, *, row_lists: bool = False) -> bool:
        shapes = set()
        for layer in self._attention_layers:
            if isinstance(layer, nn.Indexer):
                continue
            if layer.head_size == _LATENT_HEAD and not (layer.latent or device.is_cpu):
                return False
            parts = stored(layer, *self._types, latent=layer.latent)
            sizes = layer.heads, layer.kv_heads, layer.head_size, layer.value_size
            types = parts[0].type.id, parts[-1].type.id
            shapes.add(probes.FlashShape(*sizes, *types, bool(layer.alibi), row_lists))
        flashes = self._machine.flashes
        return all(flashes(one, shape) for one in members(device) for shape in shapes)

    def holds_cache(
        self, device: Device, layer: nn.Attention | nn.Recurrent, *, cells: int, states: int
    ) -> bool:
        """Whether a GPU can hold a layer's KV cache or recurrent state."""
        attention = self.attention(device, False)
        if isinstance(layer, nn.Recurrent):
            runs = not self._backend(device).lacks(layer)
        else:  # Attention on the CPU would copy the layer's whole KV cache there in each step.
            runs = not isinstance(attention, FlashAttention) or self._has_flash_attention(device)
        layout = cache_layout(layer, attention, cells=cells, states=states)
        return runs and all(self._stores_rows(device, *tensor) for tensor in layout)


def cache_layout(
    layer: nn.Attention | nn.Recurrent, attention: AttentionBackend, *, cells: int, states: int
) -> list[tuple[TensorType, Shape]]:
    """The type and shape of each tensor of a layer's KV cache or recurrent states."""
    if isinstance(layer, nn.Attention):
        return attention.pools(layer, cells)
    return [(F32, (1 + states, layer.state_size))]


def _runs_paged(
    kernels: PagedAttention, layer: nn.Attention, types: tuple[TensorType, TensorType]
) -> bool:
    if layer.alibi or layer.sees or (layer.latent and not kernels.latent):
        return False
    if layer.chunked and not kernels.chunked:
        return False
    return (kernels.sparse or not isinstance(layer, _Sparse)) and kernels.supports(layer, *types)


def _quantizes_values(layers: list[nn.Attention], types: tuple[TensorType, TensorType]) -> bool:
    """Whether some values are stored quantized, apart from their keys."""
    return types[1].block > 1 and not all(layer.latent for layer in layers)


def _threads(machine: Machine, options: LoadOptions) -> Threads:
    decode = options.n_threads if options.n_threads > 0 else machine.cores
    prefill = options.n_threads_batch if options.n_threads_batch > 0 else decode
    most = min(machine.cpus, _MAX_THREADS)
    given = max(options.n_threads, options.n_threads_batch) > 0 or host.given_threads()
    return Threads(min(decode, most), min(prefill, most), options.numa, adaptive=not given)


def _may_map(file: ModelFile, machine: Machine, options: LoadOptions) -> bool:
    """Whether the CPU uses mmap. By default it reads a file that others could truncate, if it fits.

    A GPU that can map the file does so regardless, as in llama.cpp.
    """
    if "use_mmap" in options.model_fields_set:
        return options.use_mmap
    size = sum(tensor.nbytes for tensor in file.tensors.values())
    too_large = machine.free is not None and size > machine.free
    return too_large or all(guard.blocks_writers for guard in file.guards.values())


def _cache_types(layers: list[nn.Attention], options: LoadOptions) -> tuple[TensorType, TensorType]:
    keys, values = (TYPES_BY_NAME[n.upper()] for n in (options.cache_type_k, options.cache_type_v))
    if layers and all(layer.latent for layer in layers):
        values = keys
    quantized = _quantizes_values(layers, (keys, values))
    for layer in layers:
        parts = stored(layer, keys, values, latent=layer.latent)
        for kind, size in (parts[0].type, layer.head_size), (parts[-1].type, layer.value_size):
            if size % kind.block:
                raise UnsupportedError(
                    f"A {kind.name} KV cache needs heads of a multiple of {kind.block} values, and "
                    f"this model's have {size}. Use f16."
                )
    if (options.flash_attn or quantized) and any(layer.bias for layer in layers):
        raise UnsupportedError(
            "This model adds a bias to its attention, so it can have neither flash attention nor "
            "quantized values. Leave -fa on auto and -ctv on f16."
        )
    if options.flash_attn is False and quantized:
        raise UnsupportedError(
            f"{values.name} values need flash attention. Leave -fa on auto, or use -ctv f16."
        )
    return keys, values


def _overrides(file: ModelFile, machine: Machine, options: LoadOptions) -> dict[str, Device | None]:
    """Each tensor's device from --override-tensor. The first pattern that matches counts."""
    known: dict[str, Device | None] = {"CPU": None} | {gpu.name: gpu for gpu in machine.gpus}
    targets = {name.lower(): device for name, device in known.items()}
    # llama.cpp's name for a worker's memory.
    targets |= {f"rpc{d.index}[{d.description}]".lower(): d for d in machine.gpus if d.remote}
    overrides: dict[str, Device | None] = {}
    for pattern, name in options.override_tensor.items():
        if name.lower() not in targets:
            raise InputError(
                f"--override-tensor names the device {name!r}, which is not in use."
                f"{did_you_mean(name, known)} There are: {', '.join(known)}."
            )
        for tensor in filter(re.compile(pattern).search, file.tensors):
            overrides.setdefault(tensor, targets[name.lower()])
    return overrides
