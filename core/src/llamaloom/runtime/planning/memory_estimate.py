"""Estimates a plan's compute buffers with ggml's own allocator, and allocates nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

from ... import nn
from ...ggml.arena import Arena
from ...ggml.buffers import PretendBuffer
from ...ggml.devices import Device
from ...ggml.executor import AbortFlag, Executor
from ...ggml.library import Handle
from ..definition import ModelDefinition
from ..graph.base_compiler import Compiler
from ..graph.compiler import GraphCompiler
from .devices import Machine
from .plan import Plan


class Measurement(NamedTuple):
    """The compute buffers of a plan's largest graphs, and their CPU fallbacks."""

    compute_buffers: Mapping[Device, int]
    """Bytes on each device."""
    fallbacks: Sequence[tuple[Device, str]] = ()
    """See `Compiler.fallbacks`."""


def measure(
    definition: ModelDefinition,
    machine: Machine,
    plan: Plan,
    compiler_type: type[Compiler[Any]] = GraphCompiler,
) -> Measurement:
    """Compile the largest graphs. A vision encoder's plan needs the `VisionCompiler`."""
    total: Counter[Device] = Counter()
    fallbacks = []
    with ExitStack() as resources:
        arena = Arena(len(plan.weights.all_placements) + 2 * len(plan.kv_cache.tensors))
        compiler = compiler_type(definition, plan, _meta_tensors(plan, arena, resources))
        executor = resources.enter_context(closing(Executor(plan.devices, AbortFlag())))
        for compiled in map(compiler.compile, compiler.largest_keys()):
            fallbacks += compiler.fallbacks(compiled)
            with closing(executor.workspace(offload=bool(plan.weights.offloaded))) as workspace:
                sizes = workspace.measure(compiled.work)
            # An accelerator shares the CPU's buffer.
            total.update({d: size for d, size in sizes.items() if d.kind != "accelerator"})
    machine.check()
    return Measurement(total, list(dict.fromkeys(fallbacks)))


def _meta_tensors(plan: Plan, arena: Arena, resources: ExitStack) -> dict[object, Handle]:
    """The weights' and the KV cache's tensors, in buffers that have no memory."""
    buffers: dict[tuple[Handle, bool], PretendBuffer] = {}

    def place(tensor: Handle, buffer_type: Handle, *, weights: bool) -> Handle:
        if (buffer_type, weights) not in buffers:
            buffer = resources.enter_context(closing(PretendBuffer(buffer_type, weights=weights)))
            buffers[buffer_type, weights] = buffer
        return buffers[buffer_type, weights].place(tensor)

    stored: dict[object, Handle] = {}
    for weight, p in plan.weights.all_placements.items():
        buffer_type = p.buffer_type or (p.device or plan.cpu).buffer_type()
        stored[weight] = place(arena.tensor(p.type, p.stored_shape), buffer_type, weights=True)
        if p.stream:
            stored[p.stream] = 0  # Its function, which is not called.
    for layer, specs in plan.kv_cache.tensors.items():
        buffer_type = plan.kv_cache.devices[layer].buffer_type()
        own = [place(arena.tensor(s.type, s.shape), buffer_type, weights=False) for s in specs]
        stored[layer] = own if isinstance(layer, nn.Attention) else own[0]
    return stored
