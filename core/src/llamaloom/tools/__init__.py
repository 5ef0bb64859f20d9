"""The model tools: each is a function here and a subcommand. See docs/tools.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..convert.gguf.writer import TensorSummary as TensorSummary
    from ..convert.gguf.writer import Written as Written
    from ..hub.cache import CacheEntry as CacheEntry
    from ..hub.cache import clear_cache as clear_cache
    from ..hub.cache import list_cache as list_cache
    from .commands.compare import Candidate as Candidate
    from .commands.compare import compare as compare
    from .commands.control_vector import control_vector as control_vector
    from .commands.convert import convert as convert
    from .commands.convert import quantize as quantize
    from .commands.convert_adapter import convert_adapter as convert_adapter
    from .commands.convert_adapter import is_adapter as is_adapter
    from .commands.imatrix import Collected as Collected
    from .commands.imatrix import imatrix as imatrix
    from .commands.inspect import Description as Description
    from .commands.inspect import Memory as Memory
    from .commands.inspect import inspect as inspect
    from .commands.lookup_create import Counted as Counted
    from .commands.lookup_create import lookup_create as lookup_create
    from .commands.merge_lora import merge_lora as merge_lora
    from .commands.perplexity import perplexity as perplexity
    from .commands.split import edit_metadata as edit_metadata
    from .commands.split import merge as merge
    from .commands.split import split as split
    from .scores import Divergence as Divergence
    from .scores import Perplexity as Perplexity

_MODULES = {
    "..convert.gguf.writer": "TensorSummary Written",
    "..hub.cache": "CacheEntry clear_cache list_cache",
    ".commands.convert_adapter": "convert_adapter is_adapter",
    ".commands.imatrix": "Collected imatrix",
    ".commands.compare": "Candidate compare",
    ".commands.convert": "convert quantize",
    ".commands.split": "edit_metadata merge split",
    ".commands.lookup_create": "Counted lookup_create",
    ".commands.inspect": "Description Memory inspect",
    ".commands.merge_lora": "merge_lora",
    ".scores": "Divergence Perplexity",
    ".commands.perplexity": "perplexity",
    ".commands.control_vector": "control_vector",
}
if not TYPE_CHECKING:  # mypy would take a computed list for an empty one.
    __all__ = sorted(name for names in _MODULES.values() for name in names.split())


def __getattr__(name: str) -> object:
    # Lazy, so that a tool that only writes files does not wait for the engine.
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
