"""The model tools: each is a function here and a subcommand. See docs/tools.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..convert.writer import TensorSummary, Written
    from ..hub.cache import CacheEntry, clear_cache, list_cache
    from .collecting import Collected, imatrix
    from .comparing import Candidate, compare
    from .converting import convert, quantize
    from .copying import edit_metadata, merge, split
    from .describing import Description, Memory, inspect
    from .scores import Divergence, Perplexity
    from .scoring import perplexity

_MODULES = {
    "..convert.writer": "TensorSummary Written",
    "..hub.cache": "CacheEntry clear_cache list_cache",
    ".collecting": "Collected imatrix",
    ".comparing": "Candidate compare",
    ".converting": "convert quantize",
    ".copying": "edit_metadata merge split",
    ".describing": "Description Memory inspect",
    ".scores": "Divergence Perplexity",
    ".scoring": "perplexity",
}
__all__ = [
    "CacheEntry",
    "Candidate",
    "Collected",
    "Description",
    "Divergence",
    "Memory",
    "Perplexity",
    "TensorSummary",
    "Written",
    "clear_cache",
    "compare",
    "convert",
    "edit_metadata",
    "imatrix",
    "inspect",
    "list_cache",
    "merge",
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
