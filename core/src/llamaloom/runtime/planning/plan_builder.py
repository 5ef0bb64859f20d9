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
from .auto_fit import LayerSize, OffloadChoice
from .devices import Machine
from .partition import batch_shares, divide
from .placement import Placer, cache_layout
from .plan import CacheUnits, KVCachePlan, ModelTraits, Notes, Plan, TensorSpec, WeightPlan, members

_MIN_FITTED_CONTEXT = 4096
# A GPU's KV cache is allocated whole at load, so by default sequences share no more than this.
_MAX_SHARED_GPU_CELLS = 32768
_MIN_ENCODER_CELLS = 2048  # Short texts fill their pages badly.
_MIN_KEPT_STATES, _MAX_KEPT_STATES = 4, 256
_KEPT_WINDOWS = 2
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
        if self._traits.encodes:  # The decoder's tokens follow the encoder's.
            self._own_context *= 2
        self._state_bytes = _state_bytes(model.layers_of(nn.Recurrent))
        self._window = max((layer.window for layer in attention_layers), default=0)
        # A recurrent model resumes only from cached states, which sliding windows do not follow.
        whole = options.swa_full or self._state_bytes or not self._traits.causal
        if whole or self._window >= (options.n_ctx or self._own_context):
            self._window = 0
        self._window_bytes = self._bytes_per_token(attention_layers, windowed=True)
        # On a GPU the KV cache is allocated at load, and the fitter makes room for it.
        room = math.inf if machine.gpus else self._room(t.nbytes for t in file.tensors.values())
        self._parallel = self._fit_parallel(room / 2)
        self._states = self._count_states(room / 4)
        self.plan = functools.cache(self._plan)

    def sizes(self) -> list[LayerSize]:
        tensors, experts, sizes = self._file.tensors, self.parts.experts, []
        for layer in self.parts.layers:
            free = [weight for weight in layer.weights if weight.name not in self._placer.overrides]
            stateful = layer.stateful if self._options.offload_kqv else []
            states = sum(m.state_size for m in stateful if isinstance(m, nn.Recurrent))
            fixed = sum(tensors[weight.name].nbytes for weight in free if weight not in experts)
            sizes.append(
                LayerSize(
                    fixed=fixed + 4 * states * (1 + self._states),
                    experts=sum(
                        tensors[weight.name].nbytes for weight in free if weight in experts
                    ),
                    per_token=self._bytes_per_token(stateful),
                )
            )
        return sizes

    def cells_on(self, gpus: list[Device]) -> tuple[int, int]:
        """The KV cells that are wanted on these GPUs, and the fewest that will do."""
        if self._options.n_ctx:
            return self._options.n_ctx, self._options.n_ctx
        own = min(self._own_context, MAX_CONTEXT)
        wanted = max(own, min(own * self._parallel, _MAX_SHARED_GPU_CELLS))
        least = min(wanted, _MIN_FITTED_CONTEXT)
        layers = self._model.layers_of(nn.Attention)
        while wanted > least and not all(
            self._holds_cache(d, m, wanted) for d in gpus for m in layers
        ):
            wanted = max(least, wanted // 2 // BLOCK * BLOCK)
        return wanted, least

    def _plan(self, choice: OffloadChoice) -> Plan:
        options, signature = self._options, self.signature
        offloader = self._offload_device if choice.op_offload else None
        weights, refusals = self._placer.place(choice, offloader, self._shares)
        cache_devices = self._cache_devices(choice, refusals)
        on_host = {p.tensor.name: p.tensor for p in weights.placements.values() if not p.device}
        room = self._room(tensor.nbytes for tensor in on_host.values())
        context, cells = self._context(choice, cache_devices, room)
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
            kv_cache=self._kv_cache(cache_devices, cells),
            cpu=self._machine.cpu,
            threads=self._placer.threads,
            context=min(context, signature.limits.get("positions", context)),
            batch=self._placer.batch,
            parallel=self._parallel,
            top=_TOP_K if self._supports_top_k(weights) else 0,
            notes=Notes(reasons, warnings=list(dict.fromkeys(refusals))),
        )

    def _cache_devices(self, choice: OffloadChoice, refusals: list[str]) -> dict[_Stateful, Device]:
        """A layer's cache goes to the layer's GPU. If that cannot have it, `refusals` says so."""
        devices = {}
        for layer, gpu in zip(self.parts.layers, choice.layer_devices, strict=True):
            for module in layer.stateful:
                devices[module] = self._machine.cpu
                if (
                    gpu
                    and self._options.offload_kqv
                    and self._holds_cache(gpu, module, choice.cells)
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

    def _kv_cache(self, devices: Mapping[_Stateful, Device], cells: int) -> KVCachePlan:
        attentions, tensors = {}, dict[nn.Module, list[TensorSpec]]()
        for layer, device in devices.items():
            attention = self._placer.attention(device, self._is_windowed(layer))
            if isinstance(layer, nn.Attention):
                attentions[layer] = attention
            own = self._layer_cells(layer, cells)
            layout = enumerate(cache_layout(layer, attention, cells=own, states=self._states))
            tensors[layer] = [TensorSpec(f"{self.parts.paths[layer]}{n}", *t) for n, t in layout]
        return KVCachePlan(
            attention=[self._placer.attention(self._machine.cpu, False), *attentions.values()][-1],
            attentions=attentions,
            devices=dict(devices.items()),
            tensors=tensors,
            cells=self._main_cells(cells),
            window=self._window,
            window_cells=self._window_cells(cells, self._parallel),
            states=self._states,
            prefix_cache_bytes=self._options.cache_ram << 20,
            units=CacheUnits(
                page=max(_MIN_PAGE_BYTES, PAGE_SIZE * self._bytes_per_token(attentions)),
                window_page=PAGE_SIZE * self._window_bytes,
                state=self._state_bytes,
            ),
        )

    def _context(
        self, choice: OffloadChoice, cache_devices: Mapping[_Stateful, Device], room: float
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
            fitting = max(_MIN_FITTED_CONTEXT, self._cells_within(room, on_host))
            cells = min(own * self._parallel, MAX_CONTEXT, fitting)
        # With a GPU the largest graphs are reserved at load, and they grow with the KV cache.
        offloads = choice.op_offload and self._offload_device in self._machine.gpus
        if any(choice.layer_devices) or offloads:
            cells = min(cells, choice.cells)
        return min(own, cells), cells

    def _room(self, weights: Iterable[int]) -> float:
        """The bytes that the KV cache may take on the host, beside weights of these sizes."""
        free = self._machine.free
        return math.inf if free is None else 0.8 * (free - sum(weights))

    def _cells_within(self, room: float, layers: list[_Stateful]) -> int:
        """The most tokens for which these layers' pages, sliding windows and states have room."""
        room -= self._states * _state_bytes(layers)
        whole, windowed = (self._bytes_per_token(layers, windowed=w) for w in (False, True))
        # The sliding window pool grows with the main one, up to a limit of its own.
        largest = self._window_cells(MAX_CONTEXT, self._parallel)
        if room < largest * (whole + windowed):
            return int(room // max(1, whole + windowed))
        return int((room - largest * windowed) // max(1, whole))

    def _fit_parallel(self, room: float) -> int:
        """`n_parallel` if given, or as many sequences as have room for windows and states."""
        options = self._options

        def fits(count: int) -> bool:
            cells = self._window_cells(options.n_ctx or count * self._own_context, count)
            return cells * self._window_bytes + 2 * count * self._state_bytes <= max(room, 0)

        if "n_parallel" in options.model_fields_set:
            return options.n_parallel
        return next(filter(fits, range(options.n_parallel, 1, -1)), 1)

    def _count_states(self, room: float) -> int:
        """Two recurrent states for each running sequence, and some for the prefix cache."""
        if not (size := self._state_bytes):
            return 0
        fitting = max(_MIN_KEPT_STATES, room / size)
        kept = min(_MAX_KEPT_STATES, (self._options.cache_ram << 20) / size, fitting)
        return 2 * self._parallel + int(kept)

    def _supports_top_k(self, weights: WeightPlan) -> bool:
        size, output = self._model.config.vocab_size, weights.layer_devices[-1]
        if self.signature.result != "logits" or size <= _TOP_K or output not in self._machine.gpus:
            return False
        if output.remote:  # It claims every operation, and some GPUs lack this one.
            return False
        moved = any(weights.placements[w].device != output for w in self.parts.layers[-1].weights)
        return not moved and probes.finds_top(output, _TOP_K, size)

    def _holds_cache(self, gpu: Device, module: _Stateful, cells: int) -> bool:
        cells = self._layer_cells(module, cells)
        return self._placer.holds_cache(gpu, module, cells=cells, states=self._states)

    def _layer_cells(self, module: nn.Module, cells: int) -> int:
        windowed = self._is_windowed(module)
        return self._window_cells(cells, self._parallel) if windowed else self._main_cells(cells)

    def _is_windowed(self, module: nn.Module) -> bool:
        return isinstance(module, nn.Attention) and bool(self._window and module.window)

    def _window_cells(self, cells: int, parallel: int) -> int:
        """Cells for each running sequence's sliding window, one batch, and the prefix cache."""
        windows = (parallel + _KEPT_WINDOWS) * (self._window + 3 * PAGE_SIZE)
        return whole_blocks(min(cells, windows + self._placer.batch)) if self._window else 0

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
