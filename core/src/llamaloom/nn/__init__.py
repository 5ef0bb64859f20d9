"""What architectures are written in: configs, weight declarations, layers and tensors.

A forward pass computes nothing. It records operations, with their shapes checked, and the
runtime turns the record into a graph for whichever backend runs it.
"""

from .config import Config, DecoderConfig, key
from .experts import Experts, gated_experts
from .layers import Attention, Embedding, Linear, RMSNorm, Sinks, gated_mlp, project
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
    "Experts",
    "Inputs",
    "Linear",
    "Model",
    "Module",
    "RMSNorm",
    "Rope",
    "Sinks",
    "Tensor",
    "Weight",
    "gated_experts",
    "gated_mlp",
    "interleave_halves",
    "key",
    "project",
]
