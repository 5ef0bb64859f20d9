"""What architectures are written in: configs, weight declarations, layers and tensors.

A forward pass computes nothing. It records operations, with their shapes checked, and the
runtime turns the record into a graph for whichever backend runs it.
"""

from .attention import Attention, RelativeBias, Sinks
from .blocks import Block, ParallelBlock, PostNormBlock, SandwichBlock
from .config import Config, DecoderConfig, LayerNormConfig, hf_rope, key
from .decoder import Decoder
from .experts import Experts, best_groups, blend, choose, expert_gate, pick
from .functions import (
    Gating,
    by_position,
    clamped_gate,
    gated,
    gelu,
    gelu_tanh,
    join,
    relu,
    rms_norm,
    sigmoid,
    silu,
    soft_cap,
    softmax,
    softplus,
    tanh,
    text_mean,
    unit_length,
)
from .layers import (
    Bias,
    Embedding,
    HeadLinear,
    LayerNorm,
    Linear,
    RMSNorm,
    Scale,
    Stacked,
    gated_mlp,
    project,
)
from .mixers import MLP, FusedMLP, GatedMLP, SelfAttention
from .mixture import Mixture, MixtureConfig, feed_forward
from .model import Encoding, Inputs, Model
from .module import Module, Weight, optional
from .names import DECODER_NAMES, Names, Source, Values, by_layer, grouped_qkv, half
from .recurrent import Convolution, DeltaRule, Recurrent, Scan
from .rope import LongRope, PlainRope, Rope, interleave_halves
from .tensor import Tensor

__all__ = [
    "DECODER_NAMES",
    "MLP",
    "Attention",
    "Bias",
    "Block",
    "Config",
    "Convolution",
    "Decoder",
    "DecoderConfig",
    "DeltaRule",
    "Embedding",
    "Encoding",
    "Experts",
    "FusedMLP",
    "GatedMLP",
    "Gating",
    "HeadLinear",
    "Inputs",
    "LayerNorm",
    "LayerNormConfig",
    "Linear",
    "LongRope",
    "Mixture",
    "MixtureConfig",
    "Model",
    "Module",
    "Names",
    "ParallelBlock",
    "PlainRope",
    "PostNormBlock",
    "RMSNorm",
    "Recurrent",
    "RelativeBias",
    "Rope",
    "SandwichBlock",
    "Scale",
    "Scan",
    "SelfAttention",
    "Sinks",
    "Source",
    "Stacked",
    "Tensor",
    "Values",
    "Weight",
    "best_groups",
    "blend",
    "by_layer",
    "by_position",
    "choose",
    "clamped_gate",
    "expert_gate",
    "feed_forward",
    "gated",
    "gated_mlp",
    "gelu",
    "gelu_tanh",
    "grouped_qkv",
    "half",
    "hf_rope",
    "interleave_halves",
    "join",
    "key",
    "optional",
    "pick",
    "project",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "soft_cap",
    "softmax",
    "softplus",
    "tanh",
    "text_mean",
    "unit_length",
]
