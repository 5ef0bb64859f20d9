"""The load-time scheduler: a file, the installed plugins and the options make a plan.

Planning reads no weight and allocates nothing.
"""

import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ...config.options import LoadOptions
from ...errors import (
    ComputeError,
    InputError,
    LlamaloomError,
    LlamaloomWarning,
    PluginError,
    UnsupportedError,
)
from ...ggml.devices import Device, DeviceMemory
from ...ggml.tensor_parallel import make_tensor_parallel_group
from ...hookspecs import Tokenizer
from ...modelfile import ModelFile, Vocabulary
from ...plugins import Plugins
from ..attention.paged import PagedAttentionBackend
from ..definition import ModelDefinition
from ..loading.model_loader import bind_model, blaming
from ..loading.weight_scales import read_cache_scales
from ..loading.weights import resident_bytes
from ..lora import read_adapters
from ..ops.residual import read_control_vectors
from .auto_fit import Fitter, OffloadChoice, headroom
from .devices import Machine, open_machine
from .memory_estimate import Measurement, measure
from .option_warnings import ineffective_options, remedies
from .plan import MemoryUsage, Notes, Plan, members
from .plan_builder import PlanBuilder
from .tensor_parallel import cut_tensors

Companion = Callable[[int, int], Mapping[Device, MemoryUsage]]
"""The memory of a model that is loaded beside this one, given this one's KV cells and slots."""
Companions = Mapping[str, Companion]


class PlannedModel(NamedTuple):
    """All that a runner loads a file with: a plan, and the live objects that it was made for."""

    definition: ModelDefinition
    machine: Machine
    plan: Plan

    @property
    def batch_invariant(self) -> bool:
        """Whether results do not depend on the batch, as when all runs on our own kernels."""
        weights, attentions = self.plan.weights, self.plan.kv_cache.attentions.values()
        matrices = weights.parts.products | weights.parts.by_head
        adapted = {weight for adapter in self.definition.adapters for weight in adapter.terms}
        return (
            all(isinstance(attention, PagedAttentionBackend) for attention in attentions)
            and all(weights.placements[weight].panel for weight in matrices)
            and all(weight in matrices and len(weight.shape) == 2 for weight in adapted)
        )


def make_tokenizer(file: ModelFile, plugins: Plugins, name: str | None = None) -> Tokenizer:
    """Build the named tokenizer, by default the one that the file names."""
    vocabulary = Vocabulary(file.metadata, source=str(file.path))
    name = vocabulary.algorithm if name is None else name
    try:
        tokenizer_type = plugins.tokenizers.load(name)
    except PluginError as error:
        raise PluginError(f"{file.path} cannot be run. {error}") from error
    try:
        return tokenizer_type(vocabulary)
    except LlamaloomError:
        raise
    except Exception as error:
        raise plugins.tokenizers.broken(name, error) from error


def define_model(file: ModelFile, plugins: Plugins, options: LoadOptions) -> ModelDefinition:
    model = bind_model(file, plugins, options.config_overrides())
    read_cache_scales(model, file)
    adapters, directions = read_adapters(model, file, options), read_control_vectors(model, options)
    return ModelDefinition(model, adapters, directions)


def make_plan(
    file: ModelFile,
    plugins: Plugins,
    options: LoadOptions,
    *,
    must_fit: bool = True,
    companions: Callable[[Machine], AbstractContextManager[Companions]] = lambda _: nullcontext({}),
    rooms: Mapping[Device, DeviceMemory] | None = None,
    definition: ModelDefinition | None = None,
) -> PlannedModel:
    """Plan for this machine as it is. Close the `machine` after use, as a runner does.

    `rooms` stand in for what those GPUs report of their memory.
    """
    definition = definition or define_model(file, plugins, options)
    machine = open_machine(plugins, options)
    if rooms:
        gpus = {gpu: rooms.get(gpu, room) for gpu, room in machine.gpus.items()}
        machine = dataclasses.replace(machine, gpus=gpus)
    try:
        with companions(machine) as others, definition.whole(file) as whole, blaming(file):
            measuring = functools.partial(measure, definition, machine)
            plan = schedule(definition, whole, machine, options, measuring, others)
        for message in (*machine.problems, *plan.notes.warnings):
            warnings.warn(message, LlamaloomWarning, stacklevel=2)
        if must_fit:
            check_fit(plan, machine)
    except BaseException:
        machine.close()
        raise
    return PlannedModel(definition, machine, plan)


def schedule(
    definition: ModelDefinition,
    file: ModelFile,
    machine: Machine,
    options: LoadOptions,
    measure: Callable[[Plan], Measurement],
    companions: Companions | None = None,
) -> Plan:
    """Make a plan, which may not fit. This knows the machine only through its arguments."""
    return LoadScheduler(definition, file, machine, options, measure).plan(companions or {})


class LoadScheduler:
    """Searches the plans of one model on one machine, and measures each only once."""

    def __init__(
        self,
        definition: ModelDefinition,
        file: ModelFile,
        machine: Machine,
        options: LoadOptions,
        measure: Callable[[Plan], Measurement],
    ) -> None:
        self._file, self._machine, self._options, self._measure = file, machine, options, measure
        shares = _shares(machine, options)
        mode = self._mode = options.split_mode if len(shares) > 1 else "layer"
        fractions = _fractions(shares, machine) if mode in ("row", "tensor") else {}
        builder = self._builder = PlanBuilder(
            definition, file, machine, options, row_shares=fractions if mode == "row" else {}
        )
        layers = options.n_gpu_layers if isinstance(options.n_gpu_layers, int) else None
        if options.n_gpu_layers == "all" or (layers is None and mode == "tensor"):
            layers = len(builder.parts.layers)
        if mode == "row":
            shares = {_row_split_main_gpu(fractions, machine, options): 1}
        elif mode == "tensor":
            whole = (layers or 0) >= len(builder.parts.layers)
            _check_tensor_options(options, whole=whole, head=bool(definition.head))
            paths, result = builder.parts.paths, builder.signature.result
            sizes = list(fractions.values())
            cuts = cut_tensors(definition.model, file, paths, sizes, result=result)
            shares = {make_tensor_parallel_group(tuple(fractions), cuts): 1}
        self._shares, self._layers = shares, layers
        self._measurements: dict[OffloadChoice, Measurement] = {}

    def plan(self, companions: Companions) -> Plan:
        """The plan that puts most on the GPUs, and leaves room there for `companions`."""
        file, machine, options = self._file, self._machine, self._options
        shares, layers, mode = self._shares, self._layers, self._mode
        if not shares:
            return self._on_cpu()
        demand = self._builder.demand_on(list(shares))
        choice, reasons = self._fitter(companions).choose(demand, layers=layers)
        if companions and layers is None and not any(choice.layer_devices):
            companions = {}  # They must not take the GPUs from the model altogether.
            choice, reasons = self._fitter(companions).choose(demand, layers=layers)
        plan, (buffers, fallbacks) = self._builder.plan(choice), self._measured(choice)
        lacking = [f"{d.name} lacks the operation {op}, which falls back" for d, op in fallbacks]
        if mode == "tensor" and (causes := [*lacking, *plan.notes.warnings]):
            raise UnsupportedError(f"--split-mode tensor is not supported here. {causes[0]}")
        messages = [*plan.notes.warnings, *(f"{one} to the CPU and is slower." for one in lacking)]
        if mode != options.split_mode != "none" and options.split_mode != "layer":
            messages.append(f"--split-mode {options.split_mode} has no effect with one device.")
        messages += ineffective_options(plan, file, machine, options)
        reasons = [*_explain(layers, len(choice.layer_devices), shares, machine, options), *reasons]
        return dataclasses.replace(
            plan,
            compute_buffers=buffers,
            companions={
                name: one(choice.cells, plan.max_sequences) for name, one in companions.items()
            },
            notes=Notes(reasons, messages, list(remedies(plan, options))),
        )

    def usage_as_asked(self, cells: int, slots: int) -> Mapping[Device, MemoryUsage]:
        """The memory use with no layer given up, and a KV cache of about `cells` unless told."""
        demand = self._builder.demand_on(list(self._shares), slots)
        cells = max(demand.least_cells, min(cells, demand.cells))
        choice = self._fitter({}).as_asked(cells, slots, layers=self._layers)
        buffers = self._measured(choice).compute_buffers
        return dataclasses.replace(self._builder.plan(choice), compute_buffers=buffers).usage()

    def _on_cpu(self) -> Plan:
        builder, machine, options = self._builder, self._machine, self._options
        plan = builder.plan(OffloadChoice((None,) * len(builder.parts.layers), 0, 0))
        unwanted = options.n_gpu_layers == 0 or options.device
        reasons = ["No GPU was asked for." if unwanted else "No installed backend has a GPU."]
        if machine.accelerator and not plan.weights.offloaded:
            reasons.append(f"{machine.accelerator.name} takes batches only with --op-offload on.")
        messages = list(ineffective_options(plan, self._file, machine, options))
        return dataclasses.replace(plan, notes=Notes([*reasons, *plan.notes.reasons], messages))

    def _fitter(self, companions: Companions) -> Fitter:
        builder = self._builder

        @functools.cache
        def buffers(choice: OffloadChoice) -> Mapping[Device, int]:
            own = self._measured(choice).compute_buffers
            sizes = Counter({m: size for device, size in own.items() for m in members(device)})
            for companion in companions.values():
                usage = companion(choice.cells, builder.plan(choice).max_sequences)
                sizes.update({device: used.total for device, used in usage.items()})
            return sizes

        return Fitter(
            builder.sizes(),
            self._machine.gpus,
            self._shares,
            self._options,
            stored=lambda c: {d: used.total for d, used in builder.plan(c).usage().items()},
            buffers=buffers,
        )

    def _measured(self, choice: OffloadChoice) -> Measurement:
        if choice not in self._measurements:
            plan = self._builder.plan(choice)
            self._measurements[choice] = self._measure(plan) if plan.uses_gpus else Measurement({})
        return self._measurements[choice]


def check_fit(plan: Plan, machine: Machine) -> None:
    """Refuse a plan that is sure to run out of memory."""
    short = [
        f"{gpu.name} ({gpu.description}) needs {_mib(used.total)} MiB (weights "
        f"{_mib(used.weights)}, KV cache {_mib(used.kv_cache)}, compute buffers "
        f"{_mib(used.compute_buffers)}) and has {_mib(machine.gpus[gpu].free)} MiB free"
        for gpu, used in plan.usage().items()
        if gpu in machine.gpus and used.total > machine.gpus[gpu].free
    ]
    if short:
        raise ComputeError(
            f"The model does not fit: {'; '.join(short)}. "
            f"You can {', '.join(plan.notes.remedies)}, or use a smaller quantization."
        )
    needed = resident_bytes(plan.weights.placements.values())  # The KV cache grows as it is used.
    if machine.free is not None and needed > machine.free + machine.swap:
        raise ComputeError(
            f"The model does not fit: its weights need {_mib(needed)} MiB of the host's memory, "
            f"and {_mib(machine.free)} MiB are free. Use a smaller quantization, add devices "
            "(--rpc), or run it slowly from the disk with --no-repack --mmap."
        )


def _explain(
    layers: int | None,
    total: int,
    shares: Mapping[Device, float | None],
    machine: Machine,
    options: LoadOptions,
) -> Iterator[str]:
    if layers is None:
        margins = (f"{_mib(headroom(r, options))} MiB on {d.name}" for d, r in machine.gpus.items())
        yield f"As many layers as fit go to GPUs, leaving free at least {', '.join(margins)}."
    else:
        yield f"{min(layers, total)} of {total} layers go to GPUs, as asked."
    if len(shares) > 1:
        yield f"They are divided by {'--tensor-split' if any(shares.values()) else 'free memory'}."
    if options.override_tensor:
        yield "--override-tensor moves the weights that it names."


def _shares(machine: Machine, options: LoadOptions) -> Mapping[Device, float | None]:
    """The GPUs that may take layers, each with its share if one was given."""
    gpus, given = list(machine.gpus), options.tensor_split
    if not gpus:
        return {}
    main = machine.main_gpu(options)
    if any(given[len(gpus) :]):
        raise InputError(f"--tensor-split has {len(given)} shares, but {machine.only_gpus()}.")
    if options.split_mode == "none":
        return {main: 1}
    if any(given):
        return {gpu: share for gpu, share in zip(gpus, given, strict=False) if share}
    return dict.fromkeys(gpus)


def _fractions(shares: Mapping[Device, float | None], machine: Machine) -> dict[Device, float]:
    """Each GPU's fraction of a split: its given share, or else that of the free memory."""
    numbers = {gpu: share or max(machine.gpus[gpu].free, 1) for gpu, share in shares.items()}
    return {gpu: number / sum(numbers.values()) for gpu, number in numbers.items()}


def _row_split_main_gpu(
    fractions: Mapping[Device, float], machine: Machine, options: LoadOptions
) -> Device:
    """The main GPU of a row split, which has the KV cache and all that is not a matrix."""
    main = machine.main_gpu(options)
    if main not in fractions:
        raise InputError(f"--tensor-split gives the main GPU {main.name} no rows. Set --main-gpu.")
    if not main.row_buffer_type(fractions):
        raise UnsupportedError(
            f"--split-mode row is not supported on {', '.join(gpu.name for gpu in fractions)}: "
            "ggml splits rows only among SYCL devices. Use --split-mode tensor, in which the "
            "devices also share each layer, or layer."
        )
    return main


def _check_tensor_options(options: LoadOptions, *, whole: bool, head: bool) -> None:
    against = {
        "part of the layers (-ngl)": not whole,
        "--no-kv-offload": not options.offload_kqv,
        "--override-tensor": options.override_tensor,
        "--lora": options.lora,
        "a draft head": head,
        "--flash-attn off": options.flash_attn is False,
        "a KV cache that is not F16": (options.cache_type_k, options.cache_type_v)
        != ("f16", "f16"),
    }
    if given := [name for name, value in against.items() if value]:
        raise UnsupportedError(f"--split-mode tensor is not supported with {given[0]}. Use layer.")


def _mib(size: int) -> str:
    return f"{size / 2**20:,.0f}" if size >= 10 << 20 else f"{size / 2**20:.1f}"
