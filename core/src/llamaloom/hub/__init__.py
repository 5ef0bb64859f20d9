"""From a model's name to a local GGUF file: download, conversion on demand, and the cache.

Finding a cached model is part of every start, so the modules that import huggingface_hub or the
converter are imported only when there is work for them.
"""

from .fetch import fetch_model, find_model, find_projector, is_hub_model
from .local import local_model

__all__ = ["fetch_model", "find_model", "find_projector", "is_hub_model", "local_model"]
