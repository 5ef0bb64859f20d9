"""Plans a model together with its companions: the vision encoder and the draft model."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager

from ..config.engine import EngineOptions
from ..config.options import LoadOptions
from ..config.validation import validate
from ..errors import LlamaloomError
from ..ggml.devices import Device
from ..hub import find_model
from ..modelfile import ModelFile
from ..plugins import Plugins
from ..runtime.loading.model_loader import blaming
from ..runtime.planning.devices import Machine, open_machine
from ..runtime.planning.memory_estimate import measure
from ..runtime.planning.plan import MemoryUsage, Plan
from ..runtime.planning.scheduler import (
    Companion,
    LoadScheduler,
    PlannedModel,
    define_model,
    make_plan,
)
from .speculative.head_planning import define_as_asked, head_path, with_default_mtp

_ENCODER, _DRAFT = "vision encoder", "draft model"
_SHARED = (
    *("n_batch", "n_ubatch", "n_threads", "n_threads_batch", "kernels", "repack"),
    *("use_mmap", "use_mlock", "check_tensors", "numa", "fit_target", "kv_rows", "expand_weights"),
)


def plan_model(
    file: ModelFile, plugins: Plugins, options: LoadOptions, *, must_fit: bool = True
) -> PlannedModel:
    """As `make_plan`, with the draft head and room for the companions of `EngineOptions`."""
    if not isinstance(options, EngineOptions):
        return make_plan(file, plugins, options, must_fit=must_fit)
    planned = make_plan(
        file,
        plugins,
        options,
        must_fit=must_fit,
        companions=functools.partial(_companions, plugins, options),
        definition=define_as_asked(file, plugins, options),
    )
    return with_default_mtp(planned, file, plugins, options)


def plan_draft_model(
    file: ModelFile, plugins: Plugins, options: EngineOptions, target: Plan, machine: Machine
) -> PlannedModel:
    """Plan a draft model into what the `target`, which was planned for `machine`, has left.

    The GPUs now report less, because the driver has used some of the headroom that is meant for it.
    """
    taken = target.usage(), target.companions.get(_ENCODER, {})
    left = {}
    for gpu, room in machine.gpus.items():
        used = sum(usage[gpu].total for usage in taken if gpu in usage)
        left[gpu] = room._replace(free=max(0, room.free - used))
    return make_plan(
        file, plugins, _draft_options(options, machine, target.max_sequences), rooms=left
    )


def _draft_options(options: EngineOptions, machine: Machine, slots: int) -> LoadOptions:
    layers, remote = options.draft_gpu_layers, any(gpu.remote for gpu in machine.gpus)
    default_layers = 0 if options.n_gpu_layers == 0 else "auto"
    own = {name: getattr(options, name) for name in options.model_fields_set & {*_SHARED}} | {
        "n_ctx": options.draft_ctx or options.n_ctx,
        "n_parallel": _draft_slots(slots),
        "cache_ram": options.cache_ram // 4,
        "backends": options.backends,
        "n_gpu_layers": default_layers if layers is None else layers,
        # A remote node serves one model at a time.
        "device": options.draft_device or ([] if remote else options.device),
    }
    return validate(LoadOptions, own)


def _draft_slots(slots: int) -> int:
    return min(2 * slots, 4096)  # Each request has two sequences.


@contextmanager
def _companions(
    plugins: Plugins, options: EngineOptions, machine: Machine
) -> Iterator[Mapping[str, Companion]]:
    found: dict[str, Companion] = {}
    with ExitStack() as resources:
        if machine.gpus:
            if usage := _encoder_usage(plugins, options, machine):
                found[_ENCODER] = lambda _cells, _slots: usage
            source = dict(options.named_drafters()).get("model")
            if source and options.draft_max and not head_path(plugins, options):
                file = ModelFile(find_model(source, plugins=options.plugins))
                resources.enter_context(file)
                own = _draft_options(options, machine, options.n_parallel)
                devices = resources.enter_context(closing(open_machine(plugins, own)))
                if devices.gpus:
                    found[_DRAFT] = _draft_usage(file, plugins, own, devices)
        yield found


def _encoder_usage(
    plugins: Plugins, options: EngineOptions, machine: Machine
) -> Mapping[Device, MemoryUsage]:
    """Its weights, and the compute buffers of its largest tile. Empty unless it is on a GPU."""
    if (path := options.encoder_path()) is None:
        return {}
    from ..runtime.graph.vision_compiler import VisionCompiler
    from ..runtime.planning.vision_plan import plan_encoder

    try:
        with ModelFile(path) as file:
            planned = plan_encoder(file, plugins, machine, options)
            if not planned.plan.uses_gpus:
                return {}
            with blaming(file):
                sizes = measure(*planned, VisionCompiler).compute_buffers
    except LlamaloomError:
        if options.needs_encoder():
            raise
        return {}  # Loading it will warn, and go on without it.
    return dataclasses.replace(planned.plan, compute_buffers=sizes).usage()


def _draft_usage(
    file: ModelFile, plugins: Plugins, options: LoadOptions, machine: Machine
) -> Companion:
    definition = define_model(file, plugins, options)
    with blaming(file):
        scheduler = LoadScheduler(
            definition, file, machine, options, functools.partial(measure, definition, machine)
        )

    def usage(cells: int, slots: int) -> Mapping[Device, MemoryUsage]:
        with blaming(file):
            return scheduler.usage_as_asked(cells, _draft_slots(slots))

    return usage
