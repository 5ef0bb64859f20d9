"""Reading GGUF files."""

from .header import TensorInfo
from .model import ModelFile, shard_names
from .vocabulary import TokenKind, Vocabulary

__all__ = ["ModelFile", "TensorInfo", "TokenKind", "Vocabulary", "shard_names"]
