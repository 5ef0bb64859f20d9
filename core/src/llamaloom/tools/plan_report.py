"""The report of `inspect --plan`: plugins, placement, and the memory on each device."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..config.options import LoadOptions
from ..ggml.devices import Device
from ..modelfile import ModelFile
from ..plugins import Catalog, installed_plugins
from ..runtime.attention.base import AttentionBackend
from ..runtime.attention.masked import FlashAttention
from ..runtime.attention.paged import PagedAttentionBackend
from ..runtime.attention.row_lists import RowListAttention
from ..runtime.loading.weights import Placement
from ..runtime.planning.devices import Machine
from ..runtime.planning.partition import Layer
from ..runtime.planning.plan import Plan, members

Table = list[tuple[str, ...]]


def plugin_rows(plan: Plan, machine: Machine, file: ModelFile, options: LoadOptions) -> Table:
    plugins = installed_plugins().pinned(options.plugins)
    tokenizer = options.tokenizer or str(file.metadata.get("tokenizer.ggml.model", ""))
    started = (machine.backends[m] for device in plan.devices for m in members(device))
    chosen: list[tuple[Catalog[Any], str]] = [(plugins.architectures, plan.model.architecture)]
    chosen.append((plugins.tokenizers, tokenizer))
    chosen += [(plugins.backends, name) for name in dict.fromkeys(one.name for one in started)]
    return [
        (catalog.kind, name, offers[0].distribution if offers else "not installed")
        for catalog, name in chosen
        for offers in [catalog.offers.get(name)]
    ]


def placement_rows(plan: Plan) -> Table:
    """Neighbours that are placed alike share a row."""
    layers = [Layer("embeddings", plan.weights.parts.tables), *plan.weights.parts.layers]
    described = [(layer.name, _describe(plan, layer)) for layer in layers]
    rows: Table = [("part", "weights", "context")]
    for description, run in itertools.groupby(described, key=lambda pair: pair[1]):
        first, *rest = [name for name, _ in run]
        if any(description):
            rows.append((f"{first} to {rest[-1]}" if rest else first, *description))
    return rows


def memory_rows(plan: Plan, machine: Machine) -> Table:
    usage = plan.usage()
    rows: Table = [("MiB on", "", "weights", "context", "working", "total", "free")]
    for device in *machine.gpus, plan.cpu:
        used = usage.get(device)
        free = machine.free if device.is_cpu else machine.gpus[device].free
        sizes = (*used, used.total, free) if used else (0, 0, 0, 0, free)
        figures = ("?" if size is None else f"{size / 2**20:,.1f}" for size in sizes)
        rows.append((device.name, device.description, *figures))
        for name, others in plan.companions.items():
            if other := others.get(device):
                figures = (f"{size / 2**20:,.1f}" for size in (*other, other.total))
                rows.append((device.name, f"for the {name}", *figures, ""))
    return rows


def reasons(plan: Plan, machine: Machine) -> Iterator[str]:
    cache, weights = plan.kv_cache, plan.weights
    yield (
        f"The context holds {cache.cells:,} tokens, and one sequence up to {plan.context:,}. "
        f"A step has up to {plan.max_batch_tokens:,}."
    )
    if cache.window:
        yield f"Sliding window layers see {cache.window:,} tokens, and hold {cache.window_cells:,}."
    if cache.swap_bytes:
        kept = "recurrent states" if cache.swap_states else "sliding windows"
        yield (
            f"The prefix cache keeps its {kept} in host memory, up to "
            f"{cache.swap_bytes / 2**20:,.0f} MiB. Set that with -cram."
        )
    yield from (*plan.notes.reasons, *machine.problems, *plan.notes.warnings)
    if streams := weights.streams:
        whole, held = sum(p.tensor.nbytes for p in streams), sum(p.nbytes for p in streams)
        yield (
            f"{whole / 2**20:,.0f} MiB of experts are streamed from the file, and the most used "
            f"are kept in {held / 2**20:,.0f} MiB. Set that with --expert-cache."
        )
    if weights.offloaded and weights.offload_device:
        yield (
            f"{len(weights.offloaded)} weights on the CPU keep the file's layout, so that "
            f"{weights.offload_device.name} can take large batches. "
            "--no-op-offload would favour generation."
        )
    elif plan.uses_gpus and any(p.panel for p in plan.weights.placements.values()):
        yield "The matrices on the CPU use its own kernels, for large batches too."
    if any(device.is_cpu for device in plan.kv_cache.devices.values()):
        yield "On the CPU, the context takes memory only as it fills."


def _describe(plan: Plan, layer: Layer) -> tuple[str, str]:
    places: dict[str, Counter[bool]] = {}  # How many are experts, and how many are not.
    for weight in layer.weights:
        placement = plan.weights.placements[weight]
        if weight in plan.weights.parts.products or layer.weights is plan.weights.parts.tables:
            where = _where(plan, placement, offloaded=weight in plan.weights.offloaded)
            places.setdefault(where, Counter())[weight in plan.weights.parts.experts] += 1
    weights = [
        where if len(places) == 1 else f"{_counted(kinds)} on {where}"
        for where, kinds in places.items()
    ]
    memories = [
        _memory(plan.kv_cache.devices[memory], plan.kv_cache.attentions.get(memory))  # type: ignore[arg-type]
        for memory in layer.stateful
    ]
    return "; ".join(weights), "; ".join(dict.fromkeys(memories))


def _counted(kinds: Counter[bool]) -> str:
    if not kinds[False]:
        return "experts"
    return "1 matrix" if kinds.total() == 1 else f"{kinds.total()} matrices"


def _where(plan: Plan, placement: Placement, *, offloaded: bool) -> str:
    if placement.by_rows:
        return f"{'+'.join(gpu.name for gpu in plan.weights.row_shares)}, by rows"
    if placement.device:
        return placement.device.name + (", mapped from the file" if placement.mapped else "")
    if offloaded and plan.weights.offload_device:
        return f"CPU, large batches on {plan.weights.offload_device.name}"
    if placement.panel and plan.weights.products:
        notes = {", expanded": placement.expanded, ", streamed": placement.stream}
        return f"CPU, {plan.weights.products.name} kernels" + "".join(filter(notes.get, notes))
    if placement.on_disk:
        return "on disk"
    return "CPU, repacked by ggml" if placement.buffer_type else "CPU"


def _memory(device: Device, attention: AttentionBackend | None) -> str:
    if attention is None:
        return f"{device.name}, recurrent state"
    if isinstance(attention, PagedAttentionBackend):
        way = f"{attention.kernels.name} attention"
    elif isinstance(attention, RowListAttention):
        way = "flash attention with row lists"
    else:
        way = "flash attention" if isinstance(attention, FlashAttention) else "plain attention"
    types = "/".join(dict.fromkeys([attention.key_type.name, attention.value_type.name]))
    return f"{device.name}, {types}, {way}"
