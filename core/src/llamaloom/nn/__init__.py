"""What architectures are written in: configs, weight declarations, layers and tensors.

A forward pass computes nothing. It records operations, with their shapes checked, and the
runtime turns the record into a graph for whichever backend runs it.
"""

from .config import Config, DecoderConfig, key
from .experts import Experts, gated_experts
from .functions import gelu, sigmoid, silu, softplus, tanh, unit_length
from .layers import (
    Attention,
    Bias,
    Embedding,
    LayerNorm,
    Linear,
    RMSNorm,
    Sinks,
    Stacked,
    gated_mlp,
    project,
)
from .model import DECODER_NAMES, Encoding, Inputs, Model
from .module import Module, Weight, optional
from .recurrent import Convolution, DeltaRule, Recurrent
from .rope import Rope, interleave_halves
from .tensor import Tensor

__all__ = [
    "DECODER_NAMES",
    "Attention",
    "Bias",
    "Config",
    "Convolution",
    "DecoderConfig",
    "DeltaRule",
    "Embedding",
    "Encoding",
    "Experts",
    "Inputs",
    "LayerNorm",
    "Linear",
    "Model",
    "Module",
    "RMSNorm",
    "Recurrent",
    "Rope",
    "Sinks",
    "Stacked",
    "Tensor",
    "Weight",
    "gated_experts",
    "gated_mlp",
    "gelu",
    "interleave_halves",
    "key",
    "optional",
    "project",
    "sigmoid",
    "silu",
    "softplus",
    "tanh",
    "unit_length",
]
