"""Writing GGUF: Hugging Face checkpoints converted and quantized, without torch."""

from .checkpoint import check_checkpoint, convert_checkpoint
from .files import is_settings_file, weight_files
from .quants import QUANTS, Quant, find_quant

__all__ = [
    "QUANTS",
    "Quant",
    "check_checkpoint",
    "convert_checkpoint",
    "find_quant",
    "is_settings_file",
    "weight_files",
]
