"""The graph cache. Building a graph can take longer than running it, so graphs are reused."""

from collections import OrderedDict

from ...ggml.executor import Executor
from ...ggml.workspace import Workspace
from ..planning.plan import Plan
from .compiler import CompiledGraph, GraphCompiler, GraphKey

_MAX_GRAPHS = 32


class GraphCache:
    """An LRU cache of graphs by batch shape. Only one in each workspace has compute buffers."""

    def __init__(self, plan: Plan, compiler: GraphCompiler, executor: Executor) -> None:
        self._compiler, self._executor = compiler, executor
        # A tensor-parallel group remembers only its latest graph, and must run each it is given.
        self._capacity = 1 if plan.tensor_parallel else _MAX_GRAPHS
        self._graphs: OrderedDict[GraphKey | None, CompiledGraph] = OrderedDict()
        self.held: dict[Workspace, CompiledGraph] = {}
        # Decoding one token has its own workspace, so that its graph outlasts a prefill's.
        self.single, self.batched, self.moving = (
            executor.workspace(offload=bool(plan.weights.offloaded)) for _ in range(3)
        )
        self.moves_on_gpus = False
        if plan.uses_gpus:  # Reserve now, so that later allocations cannot starve the model.
            single, batched = compiler.largest_shapes()
            self.batched.reserve(compiler.step(batched).work)
            self.single.reserve(compiler.step(single).work)
            if moves := compiler.moves():
                self.moving.reserve(moves.work)
                self.moves_on_gpus = True

    def ready(self, shape: GraphKey | None) -> tuple[CompiledGraph, Workspace]:
        """The allocated graph for a key, or for page moves if None. CUDA replays a reused graph."""
        workspace = (self.single if shape.tokens == 1 else self.batched) if shape else self.moving
        compiled = self._graphs.get(shape) or self._build(shape)
        self._graphs.move_to_end(shape)
        if self.held.get(workspace) is not compiled:
            self._executor.wait()
            self.held.pop(workspace, None)
            workspace.allocate(compiled.work)
            self.held[workspace] = compiled
        return compiled, workspace

    def clear(self) -> None:
        self._graphs.clear()
        self.held.clear()

    def _build(self, shape: GraphKey | None) -> CompiledGraph:
        compiled = self._compiler.step(shape) if shape else self._compiler.moves()
        assert compiled
        if len(self._graphs) >= self._capacity:
            self._graphs.popitem(last=False)
        self._graphs[shape] = compiled
        return compiled
