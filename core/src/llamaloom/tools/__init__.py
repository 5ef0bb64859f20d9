"""The model tools: each is a function here and a subcommand. See docs/tools.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..convert.writer import TensorSummary, Written
    from ..hub.cache import CacheEntry, clear_cache, list_cache
    from .adapting import convert_adapter, is_adapter
    from .collecting import Collected, imatrix
    from .comparing import Candidate, compare
    from .converting import convert, quantize
    from .copying import edit_metadata, merge, split
    from .counting import Counted, lookup_create
    from .describing import Description, Memory, inspect
    from .merging import merge_lora
    from .scores import Divergence, Perplexity
    from .scoring import perplexity
    from .steering import control_vector

_MODULES = {
    "..convert.writer": "TensorSummary Written",
    "..hub.cache": "CacheEntry clear_cache list_cache",
    ".adapting": "convert_adapter is_adapter",
    ".collecting": "Collected imatrix",
    ".comparing": "Candidate compare",
    ".converting": "convert quantize",
    ".copying": "edit_metadata merge split",
    ".counting": "Counted lookup_create",
    ".describing": "Description Memory inspect",
    ".merging": "merge_lora",
    ".scores": "Divergence Perplexity",
    ".scoring": "perplexity",
    ".steering": "control_vector",
}
__all__ = [
    "CacheEntry",
    "Candidate",
    "Collected",
    "Counted",
    "Description",
    "Divergence",
    "Memory",
    "Perplexity",
    "TensorSummary",
    "Written",
    "clear_cache",
    "compare",
    "control_vector",
    "convert",
    "convert_adapter",
    "edit_metadata",
    "imatrix",
    "inspect",
    "is_adapter",
    "list_cache",
    "lookup_create",
    "merge",
    "merge_lora",
    "perplexity",
    "quantize",
    "split",
]


def __getattr__(name: str) -> object:
    # Lazy, so that a tool that only writes files does not wait for the engine.
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
