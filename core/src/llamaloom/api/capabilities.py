"""What a model can do, as its header tells before any weight is read."""

from collections.abc import Collection
from typing import Literal

from ..config.options import LoadOptions
from ..modelfile import ModelFile
from ..plugins import installed_plugins
from ..runtime.graph.tracing import trace_signature
from ..runtime.loading.model_loader import bind_model, blaming
from .model_spec import ModelSpec

Capability = Literal["generate", "vision", "embed", "rerank"]


def trace_outputs(file: ModelFile, load: LoadOptions) -> tuple[Collection[str], bool]:
    """The names of a model's outputs, and whether its file says how to pool embeddings."""
    with blaming(file):
        model = bind_model(file, installed_plugins().pinned(load.plugins), load.config_overrides())
        return trace_signature(model).shapes, bool(model.config.pooling)


def capabilities_of(spec: ModelSpec) -> frozenset[Capability]:
    """The kinds of request to route to a model, which may be downloaded and converted for this."""
    path, load = spec.fetch()
    with ModelFile(path, overrides=load.kv_overrides, shards=load.shards) as file:
        results, pools = trace_outputs(file, load)
    if "scores" in results:
        return frozenset(["rerank"])
    if "logits" not in results or pools:
        return frozenset(["embed"])
    found: set[Capability] = {"generate"}
    if load.encoder_path():
        found.add("vision")
    if spec.serving.pooling:
        found.add("embed")
    return frozenset(found)
