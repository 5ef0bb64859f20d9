"""The prompt caches."""

from ..engine.state.disk_cache import DiskCache
from ..engine.state.prompt_cache import PromptCache, RAMCache

__all__ = ["BaseLlamaCache", "LlamaCache", "LlamaDiskCache", "LlamaRAMCache"]

BaseLlamaCache = PromptCache
LlamaCache = LlamaRAMCache = RAMCache
LlamaDiskCache = DiskCache
