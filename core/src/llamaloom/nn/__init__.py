"""What architectures are written in: configs, weight declarations, layers and tensors.

A forward pass computes nothing. It records operations, with their shapes checked, and the
runtime turns the record into a graph for whichever backend runs it.
"""

from .config import Config, DecoderConfig, key
from .layers import Attention, Embedding, Linear, RMSNorm, gated_mlp, project
from .model import DECODER_NAMES, Inputs, Model
from .module import Module, Weight
from .rope import Rope, interleave_halves
from .tensor import Tensor

__all__ = [
    "DECODER_NAMES",
    "Attention",
    "Config",
    "DecoderConfig",
    "Embedding",
    "Inputs",
    "Linear",
    "Model",
    "Module",
    "RMSNorm",
    "Rope",
    "Tensor",
    "Weight",
    "gated_mlp",
    "interleave_halves",
    "key",
    "project",
]
