"""What users import."""

from ..engine.caches import DiskCache, RAMCache
from ..engine.results import Chunk, Completion, Score, Timings, TokenLogprob, Usage
from ..engine.state import State
from .callbacks import (
    LogitsProcessor,
    LogitsProcessorList,
    MinTokensLogitsProcessor,
    StoppingCriteria,
    StoppingCriteriaList,
)
from .engine import Engine
from .llama import Llama
from .shapes import CreateChatCompletionResponse, CreateCompletionResponse, CreateEmbeddingResponse
from .stream import Stream

LlamaState, LlamaRAMCache, LlamaDiskCache = State, RAMCache, DiskCache

__all__ = [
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
    "Usage",
]
