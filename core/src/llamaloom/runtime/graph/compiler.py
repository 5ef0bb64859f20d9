"""Compiles a language model's graphs: one for each batch shape, and one that moves KV pages."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from ... import nn
from ...ggml.library import Handle
from ...ggml.types import I32
from ...ggml.workspace import Work
from ...memory import PreparedBatch
from ...memory.batch import Rectangle
from ...nn.attention import attend, write_cache
from ...nn.layers import projection_part
from ...nn.sparse import select_blocks
from ..attention.base import Extent, Rows
from ..definition import ModelDefinition
from ..hidden_states import HiddenStates
from ..ops import draft, imatrix, recurrent, residual
from ..planning.plan import Plan
from .base_compiler import CompiledGraph, Compiler
from .builder import GraphBuilder, Term
from .lowering import Rule, apply, settle, takes_deferred
from .tracing import Trace, trace, trace_draft

MOVES = 8
"""The pages that one run of the moving graph copies, all at once."""
_USUAL_DRAFT = 4


class GraphKey(NamedTuple):
    """The key of the graph cache: all that a step's graph depends on."""

    tokens: int
    outputs: int
    names: tuple[str, ...]
    extents: tuple[Extent, ...]
    """What each attention backend reads of the KV cache, for each of its sliding windows."""
    rectangles: tuple[Rectangle, ...]
    top: bool = False
    """In place of the logits, give the plan's `top` largest, and then their token ids."""
    collect_imatrix: bool = False
    adapters: tuple[int, ...] = ()
    """The LoRA adapters that some token uses."""
    depth: int = 0
    """The embeddings for each image token, or 0 if the batch has no image."""
    looks_ahead: bool = False
    short_rope: bool = False
    sequences: int = 0
    """Their number if the step gives hidden states for drafters, or else 0."""
    draft_logits: int = 0
    """If only the draft head runs, how many of its first logits are needed."""


class PageMoves(NamedTuple):
    """The input of the graph that copies KV pages: `MOVES` physical sources and targets."""

    sources: list[int]
    targets: list[int]
    windowed: bool
    """Whether they are in the sliding window pool."""

    def pages(self, side: int, windowed: bool) -> list[int]:
        """The sources (0) or targets (1). In the other pool, page 0 is copied onto itself."""
        return (self.sources, self.targets)[side] if windowed == self.windowed else [0] * MOVES


class GraphCompiler(Compiler[GraphKey | None]):
    """Traces and lowers a language model's graphs. The key None is that of page moves on GPUs."""

    def __init__(
        self,
        definition: ModelDefinition,
        plan: Plan,
        stored: Mapping[object, Handle],
        hidden_states: HiddenStates | None = None,
    ) -> None:
        super().__init__(definition, plan, stored)
        self.gives_hidden_states = bool(self._head)
        self._rules |= draft.rules(hidden_states)
        self._width, cache = plan.model.config.width, plan.kv_cache
        self.gpu_attention_layers = [m for m in cache.attentions if not cache.devices[m].is_cpu]
        self._attentions = list(dict.fromkeys(cache.attentions.values()))
        self._readers = {(a, m.window): cache.cells_of(a) for m, a in cache.attentions.items()}
        on_cpu = {layer for layer, device in cache.devices.items() if device.is_cpu}
        self._rules |= recurrent.rules(plan.weights.products, on_cpu)
        self._rules |= residual.rules(self._directions)
        self._rules[imatrix.sum_activations] = imatrix.rule
        for attention in self._attentions:
            self._rules |= attention.rules
        if len(self._attentions) > 1:
            self._rules |= {op: self._by_layer(op) for op in (write_cache, attend, select_blocks)}

    def key_of(
        self, step: PreparedBatch, names: tuple[str, ...], *, top: bool, collect_imatrix: bool
    ) -> GraphKey:
        extents = tuple(
            [a.extent(a.seen(step), window, cells) for (a, window), cells in self._readers.items()]
        )
        counts = len(step.tokens), len(step.outputs)
        used = zip(*set(step.scales), strict=True)
        adapters = tuple([index for index, scales in enumerate(used) if any(scales)])
        depth = step.embedded[0].values.shape[1] // self._width if step.embedded else 0
        gives_hidden = self.gives_hidden_states and step.hidden is None and not collect_imatrix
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
            len(step.members) if gives_hidden else 0,
        )

    def largest_keys(self) -> list[GraphKey | None]:
        """The worst cases of a full batch and of a one-token step, and any page moves."""
        plan, cache = self._plan, self._plan.kv_cache
        tokens = (
            plan.max_batch_tokens if plan.model.causal else plan.max_batch_tokens - 1 + plan.context
        )
        tokens = min(tokens, cache.cells)
        decodes = min(plan.max_sequences, tokens) - 1
        rectangles = ((Rectangle(decodes, 1),) if decodes else ()) + (
            Rectangle(1, tokens - decodes),
        )

        def largest(tokens: int, rectangles: tuple[Rectangle, ...]) -> GraphKey:
            readers = self._readers.items()
            extents = tuple(
                a.largest_extent(tokens, plan.max_sequences, n) for (a, _), n in readers
            )
            names = (plan.signature.result,)
            return GraphKey(tokens, tokens, names, extents, rectangles if cache.states else ())

        many, single = (
            largest(tokens, rectangles),
            largest(1, (Rectangle(1, 1),))._replace(top=plan.gpu_top_k > 0),
        )
        steps = [many, single]
        if self._head:
            steps = [key._replace(sequences=min(key.tokens, decodes + 1)) for key in steps]
            drafts = largest(min(tokens, _USUAL_DRAFT * (decodes + 1)), ())
            steps.append(
                drafts._replace(outputs=decodes + 1, draft_logits=plan.model.config.vocab_size)
            )
        steps = [key._replace(adapters=tuple(range(len(self._adapters)))) for key in steps]
        return [*steps, None] if self.gpu_attention_layers else [*steps]

    def compile(self, key: GraphKey | None) -> CompiledGraph:
        return self.step(key) if key else self._page_moves()

    def step(self, key: GraphKey) -> CompiledGraph:
        plan, traced = self._plan, self._trace(key)
        terms: dict[nn.Weight, list[Term]] = {}
        for index in key.adapters:
            for weight, term in self._adapters[index].terms.items():
                terms.setdefault(weight, []).append(term)
        graph = GraphBuilder(
            stored=self._stored,
            extents=dict(zip(self._readers, key.extents, strict=True)),
            threads=plan.threads.decode if key.tokens == 1 else plan.threads.prefill,
            context_length=plan.model.short_rope_limit if key.short_rope else plan.context,
            rectangles=key.rectangles,
            on_gpus=plan.uses_gpus,
            exact_sums=plan.weights.exact_sums,
            terms=terms,
            spatial=bool(key.depth),
            looks_ahead=key.looks_ahead,
        )
        if key.draft_logits and (logits := traced.results[0]).op is projection_part:
            graph.first_rows[logits.inputs[0].subject[logits.subject].weight] = key.draft_logits
        values, spans = self._lower(graph, traced.operations)
        results = [settle(values[result]) for result in traced.results]
        if key.top and results:
            results = _top_k(graph, results[0], traced.results[0].shape, plan.gpu_top_k)
        # In forward-pass order, so that imatrix sums keep no activation alive.
        roots = {store.serial: values[store] for store in traced.stores}
        roots |= {n: [*nodes, *roots.get(n, ())] for n, nodes in graph.ordered.items()}
        roots |= {node.subject[0].serial: values[node][1:] for node in traced.activation_sums}
        activation_sums = [values[node] for node in traced.activation_sums]
        outputs = results + [tensor for nodes in activation_sums for tensor in nodes[1:]]
        hidden = settle(values[traced.hidden]) if traced.hidden else None
        outputs += [] if hidden is None else [hidden]
        ordered = [tensor for serial in sorted(roots) for tensor in roots[serial]]
        work = self._work(graph, ordered, outputs, spans)
        return CompiledGraph(graph, work, results, spans, activation_sums, hidden)

    def _trace(self, key: GraphKey) -> Trace:
        model, head = self._model, self._head
        if key.draft_logits and head:
            return trace_draft(model, head, tokens=key.tokens, outputs=key.outputs)
        with residual.edited(model, self._directions, key.depth):
            return trace(
                model,
                key.names,
                tokens=key.tokens,
                outputs=key.outputs,
                imatrix=key.collect_imatrix,
                head=head,
                sequences=key.sequences,
            )

    def _page_moves(self) -> CompiledGraph:
        """The graph that copies the KV pages that are on GPUs. The trip through F32 is exact."""
        plan, layers = self._plan, self.gpu_attention_layers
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
        work = Work(graph, graph.graph(writes, [], size=size), size, pins)
        return CompiledGraph(graph, work, [], {})

    def _by_layer(self, op: nn.Operation) -> Rule:
        attentions = self._plan.kv_cache.attentions
        rules = {layer: attention.rules[op] for layer, attention in attentions.items()}

        def rule(g: GraphBuilder, node: nn.Tensor, *inputs: Any) -> Any:
            return apply(rules[node.arguments[2]], g, node, inputs)  # Its layer's.

        return takes_deferred(rule)


def _moved_rows(rows: Rows, side: int, windowed: bool, moves: PageMoves) -> Any:
    return rows.of(moves.pages(side, windowed))


def _top_k(g: GraphBuilder, logits: Handle, shape: tuple[int, ...], count: int) -> list[Handle]:
    tokens = g.op("top_k", logits, count)
    values = g.reshape(g.op("get_rows", g.reshape(logits, (*shape, 1)), tokens), (shape[0], count))
    # Zero, unless any logit is NaN or infinite, which must not go unnoticed.
    taint = g.op("scale", g.op("sum_rows", logits), 0)
    return [g.op("add", values, taint), tokens]
