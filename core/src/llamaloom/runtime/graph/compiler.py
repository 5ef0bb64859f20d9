"""Compiles a plan's graphs: one for each batch shape, and one that moves KV pages on GPUs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ... import nn
from ...ggml.arena import operation_name
from ...ggml.devices import Device
from ...ggml.library import Handle
from ...ggml.types import I32
from ...ggml.workspace import Work
from ...memory import PreparedBatch
from ...nn.attention import attend, write_cache
from ...nn.recurrent import recurrence
from ..attention.base import Rows
from ..definition import ModelDefinition
from ..ops import imatrix, recurrent, residual
from ..ops.fused_matmul import FusedMatmul
from ..planning.partition import subjects
from ..planning.plan import Plan
from .builder import GraphBuilder, Term
from .lowering import RULES, Rule, apply, lower, settle, takes_deferred
from .tracing import trace

MOVES = 8
"""The pages that one run of the moving graph copies, all at once."""


class GraphKey(NamedTuple):
    """The key of the graph cache: all that a step's graph depends on."""

    tokens: int
    outputs: int
    names: tuple[str, ...]
    extents: tuple[int, ...]
    """The KV cells that each attention backend reads."""
    rectangles: tuple[tuple[int, int], ...]
    top: bool = False
    """In place of the logits, give the plan's `top` largest, and then their token ids."""
    collect_imatrix: bool = False
    adapters: tuple[int, ...] = ()
    """The LoRA adapters that some token uses."""
    depth: int = 0
    """The embeddings for each image token, or 0 if the batch has no image."""
    looks_ahead: bool = False
    short_rope: bool = False


class PageMoves(NamedTuple):
    """The input of the graph that copies KV pages: `MOVES` physical sources and targets."""

    sources: list[int]
    targets: list[int]
    windowed: bool
    """Whether they are in the sliding window pool."""

    def frames(self, side: int, windowed: bool) -> list[int]:
        """The sources (0) or targets (1). In the other pool, page 0 is copied onto itself."""
        return (self.sources, self.targets)[side] if windowed == self.windowed else [0] * MOVES


@dataclass(frozen=True)
class CompiledGraph:
    """A finished ggml graph, with the tensors that its results are read from."""

    graph: GraphBuilder
    work: Work
    results: list[Handle]
    spans: Mapping[nn.Tensor, range]
    """The indices of the ggml tensors that each operation became, if there are GPUs."""
    activation_sums: Sequence[imatrix.ActivationSumNodes] = ()


class GraphCompiler:
    """Traces and lowers a plan's graphs. `stored` has the weights' and the KV cache's tensors."""

    def __init__(
        self, definition: ModelDefinition, plan: Plan, stored: Mapping[object, Handle]
    ) -> None:
        self._model, self._adapters, self._directions = definition
        self._plan, self._stored, self._width = plan, stored, plan.model.config.width
        self._attentions = list(dict.fromkeys(plan.kv_cache.attentions.values()))
        self._rules = RULES | recurrent.RULES | residual.rules(self._directions)
        self._rules[imatrix.sum_activations] = imatrix.rule
        for attention in self._attentions:
            self._rules |= attention.rules
        if len(self._attentions) > 1:
            self._rules |= {op: self._by_layer(op) for op in (write_cache, attend)}
        if plan.weights.products:
            self._rules |= FusedMatmul(plan.weights.products, plan.weights.all_placements).rules

    def shape_of(
        self, step: PreparedBatch, names: tuple[str, ...], *, top: bool, collect_imatrix: bool
    ) -> GraphKey:
        extents = tuple([attention.extent(attention.seen(step)) for attention in self._attentions])
        counts = len(step.tokens), len(step.outputs)
        used = zip(*set(step.scales), strict=True)
        adapters = tuple([index for index, scales in enumerate(used) if any(scales)])
        depth = step.embedded[0].values.shape[1] // self._width if step.embedded else 0
        return GraphKey(
            *counts,
            names,
            extents,
            step.rectangles(),
            top,
            collect_imatrix,
            adapters,
            depth,
            step.looks_ahead,
            step.short_rope,
        )

    def largest_shapes(self) -> tuple[GraphKey, GraphKey]:
        """The worst-case keys of a one-token step and of a full batch."""
        plan = self._plan
        tokens = min(
            plan.batch if plan.model.causal else plan.batch - 1 + plan.context, plan.kv_cache.cells
        )
        names, extents = (
            (plan.signature.result,),
            tuple(map(plan.kv_cache.cells_of, self._attentions)),
        )
        answers = min(plan.parallel, tokens) - 1
        rectangles = (((answers, 1),) if answers else ()) + ((1, tokens - answers),)
        single = GraphKey(
            1, 1, names, extents, ((1, 1),) if plan.kv_cache.states else (), bool(plan.top)
        )
        many = GraphKey(tokens, tokens, names, extents, rectangles if plan.kv_cache.states else ())
        adapters = tuple(range(len(self._adapters)))
        return single._replace(adapters=adapters), many._replace(adapters=adapters)

    def step(self, shape: GraphKey) -> CompiledGraph:
        plan, several = self._plan, len(self._plan.devices) > 1
        with residual.edited(self._model, self._directions, shape.depth):
            counts = {"tokens": shape.tokens, "outputs": shape.outputs}
            traced = trace(self._model, shape.names, **counts, imatrix=shape.collect_imatrix)
        terms: dict[nn.Weight, list[Term]] = {}
        for index in shape.adapters:
            for weight, term in self._adapters[index].terms.items():
                terms.setdefault(weight, []).append(term)
        graph = GraphBuilder(
            stored=self._stored,
            extents=dict(zip(self._attentions, shape.extents, strict=True)),
            threads=plan.threads.decode if shape.tokens == 1 else plan.threads.prefill,
            context_length=plan.model.short_rope_limit if shape.short_rope else plan.context,
            rectangles=shape.rectangles,
            on_gpus=plan.uses_gpus,
            exact_sums=plan.weights.exact_sums,
            terms=terms,
            spatial=bool(shape.depth),
            looks_ahead=shape.looks_ahead,
        )
        spans: dict[nn.Tensor, range] = {}
        values = lower(graph, traced.operations, self._rules, spans if several else None)
        results = [settle(values[result]) for result in traced.results]
        if shape.top and results:
            results = _top_k(graph, results[0], traced.results[0].shape, plan.top)
        size = graph.count + 2 * len(self._stored)
        # In forward-pass order, so that imatrix sums keep no activation alive.
        roots = {store.serial: values[store] for store in traced.stores}
        roots |= {node.subject[0].serial: values[node][1:] for node in traced.activation_sums}
        activation_sums = [values[node] for node in traced.activation_sums]
        outputs = results + [tensor for nodes in activation_sums for tensor in nodes[1:]]
        ordered = [tensor for serial in sorted(roots) for tensor in roots[serial]]
        pins = self._pins(graph, spans) if several else []
        work = Work(graph, graph.graph(ordered, outputs, size=size), size, pins)
        return CompiledGraph(graph, work, results, spans, activation_sums)

    def moves(self) -> CompiledGraph | None:
        """The graph that copies KV pages, if any are on a GPU. The trip through F32 is exact."""
        plan = self._plan
        layers = [
            layer for layer in plan.kv_cache.attentions if not plan.kv_cache.devices[layer].is_cpu
        ]
        if not layers:
            return None
        graph = GraphBuilder(stored=self._stored)
        writes, pins = [], []
        for layer in layers:
            attention = plan.kv_cache.attentions[layer]
            for pool, rows in zip(graph.stored(layer), attention.rows(layer), strict=True):
                sources, targets = (
                    graph.step_input(
                        f"side {side} of {rows}, {attention.windowed}",
                        I32,
                        (MOVES * rows.per_page,),
                        functools.partial(_moved_rows, rows, side, attention.windowed),
                    )
                    for side in (0, 1)
                )
                table = graph.view(pool, rows.shape(plan.kv_cache.cells_of(attention)))
                taken = graph.op("get_rows", table, sources)
                pins.append((taken, plan.kv_cache.devices[layer]))
                writes.append(graph.op("set_rows", table, taken, targets))
        size = graph.count + 2 * len(layers)
        return CompiledGraph(
            graph, Work(graph, graph.graph(writes, [], size=size), size, pins), [], {}
        )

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
            if node.op in (attend, recurrence):
                device = self._plan.kv_cache.devices[subjects(node)[0]]  # type: ignore[index]
                pins |= {t: device if device.runs(t) else cpu for t in graph.computed(span)}
        return list((pins | dict.fromkeys(graph.customs, cpu)).items())

    def _by_layer(self, op: nn.Operation) -> Rule:
        rules = {
            layer: attention.rules[op]
            for layer, attention in self._plan.kv_cache.attentions.items()
        }

        def rule(g: GraphBuilder, node: nn.Tensor, *inputs: Any) -> Any:
            return apply(rules[node.arguments[2]], g, node, inputs)  # Its layer's.

        return takes_deferred(rule)


def _moved_rows(rows: Rows, side: int, windowed: bool, moves: PageMoves) -> Any:
    return rows.of(moves.frames(side, windowed))


def _top_k(g: GraphBuilder, logits: Handle, shape: tuple[int, ...], count: int) -> list[Handle]:
    tokens = g.op("top_k", logits, count)
    values = g.reshape(g.op("get_rows", g.reshape(logits, (*shape, 1)), tokens), (shape[0], count))
    # Zero, unless any logit is NaN or infinite, which must not go unnoticed.
    taint = g.op("scale", g.op("sum_rows", logits), 0)
    return [g.op("add", values, taint), tokens]
