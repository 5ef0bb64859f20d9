"""Asks ggml what a runner has allocated, and where its graphs ran."""

from collections import Counter

from llamaloom.ggml.arena import operation_name
from llamaloom.ggml.library import lib
from llamaloom.runtime.planning.plan import MemoryUsage


def operations(runner, *, single):
    """For each device, its nodes in the last graph for one token, or for several."""
    workspace = runner._single if single else runner._batched
    graph = runner._graphs.held[workspace].work.graph
    counts = {backend: Counter() for backend in workspace._backends.values()}
    for node in lib.ggml_graph_nodes(graph)[0 : lib.ggml_graph_n_nodes(graph)]:
        backend = lib.ggml_backend_sched_get_tensor_backend(workspace.scheduler, node)
        counts[backend][operation_name(node)] += 1
    return {device: counts[backend] for device, backend in workspace._backends.items()}


def allocated(runner):
    """The memory that the devices have allocated, to compare with the plan's `usage`."""
    plan, weights, cache, compute = runner.plan, {}, {}, Counter()
    for placement, tensor in (pair for one in runner._weights for pair in one._loaded.items()):
        if placement.mapped:  # Its buffer has more of the file.
            weights[placement.device or plan.cpu, tensor] = placement.tensor.nbytes
        else:
            weights[placement.device or plan.cpu, tensor.buffer] = _buffer_size(tensor)
    for layer, device in plan.kv_cache.devices.items():
        for tensor in runner.kv_cache._tensors[layer]:
            cache[device, tensor.handle.buffer] = _buffer_size(tensor.handle)
    for workspace in runner._executor._workspaces:
        for device, backend in workspace._backends.items() if workspace.scheduler else ():
            size = lib.ggml_backend_sched_get_buffer_size(workspace.scheduler, backend)
            compute[device if device.has_memory else plan.cpu] += size
    return {d: MemoryUsage(_total(weights, d), _total(cache, d), n) for d, n in compute.items()}


def _buffer_size(tensor):
    return lib.ggml_backend_buffer_get_size(tensor.buffer)


def _total(sizes, device):
    return sum(size for (owner, _), size in sizes.items() if owner == device)
