"""Builds a whole plan from a choice of devices, and sizes the KV cache."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

from ... import nn
from ...config.options import MAX_CONTEXT, LoadOptions
from ...ggml import probes
from ...ggml.devices import Device
from ...memory import PAGE_SIZE
from ...modelfile import ModelFile
from ..attention.base import BLOCK, whole_blocks
from ..definition import ModelDefinition
from ..graph.tracing import trace_signature
from ..loading.model_loader import architecture_name
from .auto_fit import Demand, LayerSize, OffloadChoice
from .devices import Machine
from .partition import batch_shares, divide
from .placement import Placer, cache_layout
from .plan import CacheUnits, KVCachePlan, ModelTraits, Notes, Plan, TensorSpec, WeightPlan, members
from .pools import Pools

_MIN_FITTED_CONTEXT = 4096
# A GPU's KV cache is allocated whole at load, so by default sequences share no more than this.
_MAX_SHARED_GPU_CELLS = 32768
_MIN_ENCODER_CELLS = 2048  # Short texts fill their pages badly.
_MIN_PAGE_BYTES = 1 << 14  # A cached page counts as this much, for its bookkeeping.
_TOP_K = 128
_Stateful = nn.Attention | nn.Recurrent


class PlanBuilder:
    """Makes a `Plan` for each `OffloadChoice`, and computes what they share only once."""

    def __init__(
        self,
        definition: ModelDefinition,
        file: ModelFile,
        machine: Machine,
        options: LoadOptions,
        *,
        row_shares: Mapping[Device, float],
    ) -> None:
        model = self._model = definition.model
        self._head = definition.head
        self._file, self._machine, self._options = file, machine, options
        self.parts, self.signature = divide(model), trace_signature(model)
        self._placer = Placer(
            file, self.parts, machine, options, row_shares=row_shares, adapters=definition.adapters
        )
        self._offload_device = self._placer.offload_device()
        self._shares = batch_shares(model, self.signature.result) if self._offload_device else {}
        attention_layers = model.layers_of(nn.Attention)
        ropes = [rope for rope in model.layers_of(nn.LongRope) if rope.rope_factors_long.weight]
        self._traits = ModelTraits(
            architecture_name(file),
            model.config,
            causal=all(layer.causal or layer.sees for layer in attention_layers),
            start_token=model.start_token,
            short_rope_limit=max((rope.trained_context for rope in ropes), default=0),
        )
        self._own_context = int(model.config.context_length)
        if self._traits.is_encoder_decoder:  # The decoder's tokens follow the encoder's.
            self._own_context *= 2
        self._state_bytes = _state_bytes(model.layers_of(nn.Recurrent))
        self._window = max((layer.window for layer in attention_layers), default=0)
        # A recurrent model resumes only from cached states, which sliding windows do not follow.
        whole = options.swa_full or self._state_bytes or not self._traits.causal
        if whole or self._window >= (options.n_ctx or self._own_context):
            self._window = 0
        self._window_bytes = self._bytes_per_token(attention_layers, windowed=True)
        on_disk = {w.name for w in self.parts.tables if self._placer.leaves_on_disk(w)}
        room = self._room(t.nbytes for t in file.tensors.values() if t.name not in on_disk)
        apart = machine.gpus and not any(
            gpu.kind == "integrated" or gpu.maps_files() for gpu in machine.gpus
        )
        self._host_pools = Pools(
            slots=options.n_parallel,
            batch=self._placer.batch,
            window=self._window,
            window_bytes=self._window_bytes,
            state_bytes=self._state_bytes,
            cache_bytes=options.cache_ram << 20,
            host_bytes=(self._room(()) if apart else room) / 4,
            drafts=not machine.gpus or options.asks_for_drafts(),
        )
        # On a GPU the KV cache is allocated at load, and the fitter makes room for it.
        self._parallel = self._fit_parallel(math.inf if machine.gpus else room / 2)
        self.plan = functools.cache(self._plan)

    def sizes(self) -> list[LayerSize]:
        tensors, experts, sizes = self._file.tensors, self.parts.experts, []
        for layer in self.parts.layers:
            free = [weight for weight in layer.weights if weight.name not in self._placer.overrides]
            stateful = layer.stateful if self._options.offload_kqv else []
            sizes.append(
                LayerSize(
                    fixed=sum(tensors[w.name].nbytes for w in free if w not in experts),
                    experts=sum(tensors[w.name].nbytes for w in free if w in experts),
                    kv_cache=functools.partial(self._bytes_on_gpu, stateful),
                )
            )
        return sizes

    def demand_on(self, gpus: list[Device], slots: int | None = None) -> Demand:
        """The KV cache that is wanted on these GPUs, by default for the options' slots."""
        options, slots = self._options, slots or self._parallel
        costly = (self._state_bytes or self._window) and self._traits.causal and options.offload_kqv
        least_slots = 1 if costly and "n_parallel" not in options.model_fields_set else slots
        if cells := options.n_ctx:
            return Demand(cells, cells, cells, slots, least_slots)
        own = min(self._own_context, MAX_CONTEXT)
        cells = max(own, min(own * slots, _MAX_SHARED_GPU_CELLS))
        least = min(own, _MIN_FITTED_CONTEXT)
        layers, pools = self._model.layers_of(nn.Attention), self._pools(slots, on_gpu=True)
        while cells > least and not all(
            self._holds_cache(d, m, cells, pools) for d in gpus for m in layers
        ):
            cells = max(least, cells // 2 // BLOCK * BLOCK)
        return Demand(cells, min(own, cells), least, slots, least_slots)

    def _plan(self, choice: OffloadChoice) -> Plan:
        options, signature = self._options, self.signature
        offloader = self._offload_device if choice.op_offload else None
        weights, refusals = self._placer.place(choice, offloader, self._shares)
        cache_devices = self._cache_devices(choice, refusals)
        on_gpu = any(
            not device.is_cpu and (isinstance(layer, nn.Recurrent) or self._is_windowed(layer))
            for layer, device in cache_devices.items()
        )
        pools = self._pools(choice.slots, on_gpu=on_gpu)
        on_host = {p.tensor.name: p for p in weights.placements.values() if p.in_host_memory}
        room = self._room(p.nbytes for p in on_host.values())
        context, cells = self._context(choice, cache_devices, pools, room)
        if len(members(weights.layer_devices[-1])) > 1:  # ggml cannot read a partial sum.
            signature = dataclasses.replace(signature, shapes=signature.final_shapes)
        fewer = (
            f"Memory has room for {self._parallel} of {options.n_parallel} requests at a time. "
            "Set their number with -np."
        )
        reasons = [fewer] if self._parallel < options.n_parallel else []
        return Plan(
            model=self._traits,
            signature=signature,
            weights=weights,
            kv_cache=self._kv_cache(cache_devices, cells, pools),
            cpu=self._machine.cpu,
            threads=self._placer.threads,
            context=min(context, signature.limits.get("positions", context)),
            max_batch_tokens=self._placer.batch,
            max_sequences=pools.slots,
            gpu_top_k=_TOP_K if self._supports_top_k(weights) else 0,
            notes=Notes(reasons, warnings=list(dict.fromkeys(refusals))),
        )

    def _cache_devices(self, choice: OffloadChoice, refusals: list[str]) -> dict[_Stateful, Device]:
        """A layer's cache goes to the layer's GPU. If that cannot have it, `refusals` says so."""
        devices, pools = {}, self._pools(choice.slots, on_gpu=True)
        for layer, gpu in zip(self.parts.layers, choice.layer_devices, strict=True):
            for module in layer.stateful:
                devices[module] = self._machine.cpu
                if (
                    gpu
                    and self._options.offload_kqv
                    and self._holds_cache(gpu, module, choice.cells, pools)
                ):
                    devices[module] = gpu
                elif gpu and self._options.offload_kqv:
                    cause = (
                        "cannot hold a KV cache of this size and type, or attend to it"
                        if isinstance(module, nn.Attention)
                        else "cannot use a recurrent state of this size"
                    )
                    refusals.append(f"{gpu.name} {cause}, so it stays on the CPU.")
        return devices

    def _kv_cache(
        self, devices: Mapping[_Stateful, Device], cells: int, pools: Pools
    ) -> KVCachePlan:
        attentions, tensors = {}, dict[nn.Module, list[TensorSpec]]()
        for layer, device in devices.items():
            attention = self._placer.attention(device, self._is_windowed(layer))
            if isinstance(layer, nn.Attention):
                attentions[layer] = attention
            own = self._layer_cells(layer, cells, pools)
            layout = enumerate(cache_layout(layer, attention, cells=own, states=pools.states))
            tensors[layer] = [TensorSpec(f"{self.parts.paths[layer]}{n}", *t) for n, t in layout]
        return KVCachePlan(
            attention=[self._placer.attention(self._machine.cpu, False), *attentions.values()][-1],
            attentions=attentions,
            devices=dict(devices.items()),
            tensors=tensors,
            draft_layers=frozenset(self._head.layers_of(nn.Attention) if self._head else ()),
            cells=self._main_cells(cells),
            window=self._window,
            window_cells=pools.window_cells(cells),
            states=pools.states,
            running_states=pools.running_states,
            swap_states=pools.swap_states,
            swap_pages=pools.swap_pages(cells),
            prefix_cache_bytes=self._options.cache_ram << 20,
            keeps_longest="cache_ram" not in self._options.model_fields_set,
            units=CacheUnits(
                page=max(_MIN_PAGE_BYTES, PAGE_SIZE * self._bytes_per_token(attentions)),
                window_page=PAGE_SIZE * self._window_bytes,
                state=self._state_bytes,
            ),
        )

    def _context(
        self,
        choice: OffloadChoice,
        cache_devices: Mapping[_Stateful, Device],
        pools: Pools,
        room: float,
    ) -> tuple[int, int]:
        """The context size of one sequence, and the KV cells of all together.

        Unless told, each has the model's own context, as far as the memory that is left goes.
        """
        options = self._options
        if options.n_ctx:
            return options.n_ctx, options.n_ctx
        own = self._own_context
        cells = min(own, MAX_CONTEXT)
        if room < math.inf:
            on_host = [layer for layer, device in cache_devices.items() if device.is_cpu]
            fitting = max(_MIN_FITTED_CONTEXT, self._cells_within(room, on_host, pools))
            cells = min(own * pools.slots, MAX_CONTEXT, fitting)
        # With a GPU the largest graphs are reserved at load, and they grow with the KV cache.
        offloads = choice.op_offload and self._offload_device in self._machine.gpus
        if any(choice.layer_devices) or offloads:
            cells = min(cells, choice.cells)
        return min(own, cells), cells

    def _room(self, weights: Iterable[int]) -> float:
        """The bytes that the KV cache may take on the host, beside weights of these sizes."""
        free = self._machine.free
        return math.inf if free is None else 0.8 * (free - sum(weights))

    def _cells_within(self, room: float, layers: list[_Stateful], pools: Pools) -> int:
        """The most tokens for which these layers' pages, sliding windows and states have room."""
        room -= pools.states * _state_bytes(layers)
        whole, windowed = (self._bytes_per_token(layers, windowed=w) for w in (False, True))
        # The sliding window pool grows with the main one, up to a limit of its own.
        largest = pools.window_cells(MAX_CONTEXT)
        if room < largest * (whole + windowed):
            return int(room // max(1, whole + windowed))
        return int((room - largest * windowed) // max(1, whole))

    def _fit_parallel(self, room: float) -> int:
        """`n_parallel` if given, or as many sequences as have room for windows and states."""
        options = self._options

        def fits(count: int) -> bool:
            pools = dataclasses.replace(self._host_pools, slots=count)
            cells = pools.window_cells(options.n_ctx or count * self._own_context)
            return cells * self._window_bytes + 2 * count * self._state_bytes <= max(room, 0)

        if "n_parallel" in options.model_fields_set:
            return options.n_parallel
        return next(filter(fits, range(options.n_parallel, 1, -1)), 1)

    def _pools(self, slots: int | None, *, on_gpu: bool) -> Pools:
        # The slots do not limit how many sequences an encoder's step has.
        swaps = on_gpu and self._traits.causal
        return dataclasses.replace(self._host_pools, slots=slots or self._parallel, swaps=swaps)

    def _bytes_on_gpu(self, layers: list[_Stateful], cells: int, slots: int) -> int:
        pools = self._pools(slots, on_gpu=True)
        return (
            self._bytes_per_token(layers) * cells
            + self._bytes_per_token(layers, windowed=True) * pools.window_cells(cells)
            + _state_bytes(layers) * (1 + pools.states)
        )

    def _supports_top_k(self, weights: WeightPlan) -> bool:
        size, output = self._model.config.vocab_size, weights.layer_devices[-1]
        if self.signature.result != "logits" or size <= _TOP_K or output not in self._machine.gpus:
            return False
        if output.remote:  # It claims every operation, and some GPUs lack this one.
            return False
        moved = any(weights.placements[w].device != output for w in self.parts.layers[-1].weights)
        return not moved and probes.finds_top(output, _TOP_K, size)

    def _holds_cache(self, gpu: Device, module: _Stateful, cells: int, pools: Pools) -> bool:
        cells = self._layer_cells(module, cells, pools)
        return self._placer.holds_cache(gpu, module, cells=cells, states=pools.states)

    def _layer_cells(self, module: nn.Module, cells: int, pools: Pools) -> int:
        return pools.window_cells(cells) if self._is_windowed(module) else self._main_cells(cells)

    def _is_windowed(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Attention) and bool(self._window and module.window)

    def _main_cells(self, cells: int) -> int:
        return whole_blocks(cells if self._traits.causal else max(cells, _MIN_ENCODER_CELLS))

    def _bytes_per_token(self, layers: Iterable[nn.Module], *, windowed: bool = False) -> int:
        """A token's KV bytes in the main pool, or else in the sliding window pool."""
        attention = self._placer.attention(self._machine.cpu, False)
        return sum(
            attention.bytes_per_token(module)
            for module in layers
            if isinstance(module, nn.Attention) and self._is_windowed(module) == windowed
        )


def _state_bytes(layers: Iterable[nn.Module]) -> int:
    return 4 * sum(layer.state_size for layer in layers if isinstance(layer, nn.Recurrent))
