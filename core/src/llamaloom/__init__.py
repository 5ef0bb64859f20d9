"""Runs GGUF language models through plugins."""

from typing import TYPE_CHECKING

from .errors import LlamaloomError

if TYPE_CHECKING:
    from .api import *  # noqa: F403
    from .compat import *  # noqa: F403

__version__ = "0.1.0"
__all__ = [  # noqa: F405
    "Chunk",
    "Completion",
    "CreateChatCompletionResponse",
    "CreateCompletionResponse",
    "CreateEmbeddingResponse",
    "DiskCache",
    "Engine",
    "Llama",
    "LlamaDiskCache",
    "LlamaRAMCache",
    "LlamaState",
    "LlamaloomError",
    "LogitsProcessor",
    "LogitsProcessorList",
    "MinTokensLogitsProcessor",
    "RAMCache",
    "Score",
    "State",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "Stream",
    "Timings",
    "TokenLogprob",
    "ToolCall",
    "ToolRun",
    "Usage",
]


def __getattr__(name: str) -> object:
    # Lazy, so that `llamaloom --help` does not wait for numpy and pydantic.
    if name in __all__:
        from . import api, compat

        return getattr(api if hasattr(api, name) else compat, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
