"""The graph cache. Building a graph can take longer than running it, so graphs are reused."""

from collections import OrderedDict
from typing import Generic

from ...ggml.executor import Executor
from ...ggml.workspace import Workspace
from .base_compiler import CompiledGraph, Compiler, Key


class GraphCache(Generic[Key]):
    """An LRU cache of compiled graphs. Only one in each workspace has compute buffers."""

    def __init__(self, compiler: Compiler[Key], executor: Executor, capacity: int) -> None:
        self._compiler, self._executor, self._capacity = compiler, executor, capacity
        self._graphs: OrderedDict[Key, CompiledGraph] = OrderedDict()
        self.held: dict[Workspace, CompiledGraph] = {}

    def get(self, key: Key) -> CompiledGraph:
        """The key's graph. Building it does not disturb one that a device is running."""
        if (compiled := self._graphs.get(key)) is None:
            compiled = self._graphs[key] = self._compiler.compile(key)
            if len(self._graphs) > self._capacity:
                self._graphs.popitem(last=False)
        self._graphs.move_to_end(key)
        return compiled

    def ready(self, key: Key, workspace: Workspace) -> CompiledGraph:
        """The key's graph, allocated in the workspace. CUDA replays a graph that is reused."""
        compiled = self.get(key)
        if self.held.get(workspace) is not compiled:
            self._executor.wait()
            self.held.pop(workspace, None)
            workspace.allocate(compiled.work)
            self.held[workspace] = compiled
        return compiled

    def clear(self) -> None:
        self._graphs.clear()
        self.held.clear()
