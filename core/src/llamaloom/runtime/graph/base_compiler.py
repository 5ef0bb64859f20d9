"""What the compilers of language models and of vision encoders share: lowering and pinning."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ... import nn
from ...ggml.arena import operation_name
from ...ggml.devices import Device
from ...ggml.library import Handle
from ...ggml.workspace import Work
from ...nn.attention import attend
from ...nn.recurrent import recurrence
from ...nn.sparse import select_blocks
from ..definition import ModelDefinition
from ..ops import imatrix
from ..ops.fused_matmul import FusedMatmul
from ..planning.partition import subjects
from ..planning.plan import Plan
from .builder import GraphBuilder
from .lowering import RULES, lower

Key = TypeVar("Key")


@dataclass(frozen=True)
class CompiledGraph:
    """A finished ggml graph, with the tensors that its results are read from."""

    graph: GraphBuilder
    work: Work
    results: list[Handle]
    spans: Mapping[nn.Tensor, range]
    """The indices of the ggml tensors that each operation became, if there are GPUs."""
    activation_sums: Sequence[imatrix.ActivationSumNodes] = ()
    hidden: Handle | None = None
    """See `Trace.hidden`."""


class Compiler(abc.ABC, Generic[Key]):
    """Makes a plan's graph for each key. `stored` has the weights' and the KV cache's tensors."""

    def __init__(
        self, definition: ModelDefinition, plan: Plan, stored: Mapping[object, Handle]
    ) -> None:
        self._model, self._adapters, self._directions, self._head, *_ = definition
        self._plan, self._stored, self._rules = plan, stored, dict(RULES)
        if plan.weights.products:
            self._rules |= FusedMatmul(plan.weights.products, plan.weights.all_placements).rules

    @abc.abstractmethod
    def compile(self, key: Key) -> CompiledGraph: ...

    @abc.abstractmethod
    def largest_keys(self) -> Sequence[Key]:
        """For each workspace, the key of the graph that needs the largest compute buffers."""

    def fallbacks(self, compiled: CompiledGraph) -> list[tuple[Device, str]]:
        """The operations that their planned device lacks, and that fall back to the CPU."""
        plan, lacking = self._plan, dict[tuple[Device, str], None]()
        sites: dict[nn.Tensor, Device] = {}
        for node, span in compiled.spans.items():
            latest = max(node.inputs, key=lambda source: source.serial, default=None)
            site = sites[node] = self._site(node) or (sites[latest] if latest else plan.cpu)
            for tensor in compiled.graph.computed(span) if site.has_memory else ():
                if not site.runs(tensor) and tensor not in compiled.graph.customs:
                    lacking[site, operation_name(tensor)] = None
        return list(lacking)

    def _lower(
        self, graph: GraphBuilder, operations: Sequence[nn.Tensor]
    ) -> tuple[dict[nn.Tensor, Any], dict[nn.Tensor, range]]:
        """Each operation's value, and its `CompiledGraph.spans`."""
        spans: dict[nn.Tensor, range] = {}
        # A tensor-parallel group cannot tell how a strided view is divided.
        graph.reads_strides = not self._plan.tensor_parallel
        several = len(self._plan.devices) > 1
        return lower(graph, operations, self._rules, spans if several else None), spans

    def _work(
        self,
        graph: GraphBuilder,
        roots: list[Handle],
        outputs: list[Handle],
        spans: Mapping[nn.Tensor, range],
    ) -> Work:
        size = graph.count + 2 * len(self._stored)
        pins = self._pins(graph, spans) if spans else []
        return Work(graph, graph.graph(roots, outputs + graph.kept, size=size), size, pins)

    def _site(self, node: nn.Tensor) -> Device | None:
        plan = self._plan
        for subject in subjects(node):
            if isinstance(subject, nn.Module) and subject in plan.kv_cache.devices:
                return plan.kv_cache.devices[subject]
            weight = subject if isinstance(subject, nn.Weight) else getattr(subject, "weight", None)
            if weight and not isinstance(subject, nn.Rope):
                return plan.weights.placements[weight].device or plan.cpu
        return None

    def _pins(
        self, graph: GraphBuilder, spans: Mapping[nn.Tensor, range]
    ) -> list[tuple[Handle, Device]]:
        """Pin nodes to their KV cache's device, or ggml might copy the whole cache elsewhere."""
        cpu, pins = self._plan.cpu, dict[Handle, Device]()
        for node, span in spans.items():
            if node.op in (attend, select_blocks, recurrence):
                device = self._plan.kv_cache.devices[subjects(node)[0]]  # type: ignore[index]
                pins |= {t: device if device.runs(t) else cpu for t in graph.computed(span)}
        return list((pins | dict.fromkeys(graph.customs, cpu)).items())
