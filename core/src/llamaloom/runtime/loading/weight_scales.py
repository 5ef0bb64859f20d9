"""Finds the scales that a file stores beside its matrices, as NVFP4 and FP8 files do.

`NAME.scale` multiplies the products by `NAME.weight`: one number, or one for each expert. It is
part of how the matrix is stored, so it comes before any adapter's term and the bias.
"""

import math
import re
from collections.abc import Mapping

from ... import nn
from ...errors import ModelFileError
from ...ggml.types import F32
from ...modelfile import ModelFile, TensorInfo

_CACHE_SCALES = "attn_k.k_scale", "attn_v.v_scale"
_BLOCK = re.compile(r"blk\.\d+\.")


def bind_scales(model: nn.Model, tensors: Mapping[str, TensorInfo]) -> set[str]:
    """Set the `weight_scale` of each layer that has one, and return the scales that are no weights.

    The model's other weights must be bound.
    """
    spare: set[str] = set()
    if not any(name.endswith("scale") for name in tensors):
        return spare
    for path, layer in list(model.modules()):
        if block := _BLOCK.match(path):
            spare.update(block[0] + name for name in _CACHE_SCALES)
        if not isinstance(layer, nn.Linear | nn.Experts):
            continue
        spare.add(path + "input_scale")  # It calibrates narrow activations, and we have none.
        name, matrix = path + "scale", tensors.get(path + "weight")
        if matrix is None or name not in tensors:
            continue
        if isinstance(layer, nn.Experts):
            # llama.cpp's converter folds a learned scale into NVFP4's own.
            if layer.scale and (matrix.type.name == "NVFP4" or not _is_learned(model, name)):
                layer.weight_scale = layer.scale
        elif not hasattr(layer, "scale"):  # A family may have a `scale` of another meaning.
            scale = nn.Weight(1)
            scale.name, layer.weight_scale = name, scale
            vars(layer)["scale"] = scale
    return spare


def read_cache_scales(model: nn.Model, file: ModelFile) -> None:
    """Set each attention layer's `fp8_scales`, with which its keys and values fit within ±448."""
    for path, layer in model.modules():
        if isinstance(layer, nn.Indexer):
            continue
        if isinstance(layer, nn.Attention) and (block := _BLOCK.match(path)):
            keys, values = (_cache_scale(file, block[0] + name) for name in _CACHE_SCALES)
            layer.fp8_scales = keys, values


def read_scalars(model: nn.Model, file: ModelFile) -> None:
    """Set the `value` of each `Scalar`. The model's weights must be bound."""
    for _, weight in model.weights():
        if isinstance(weight, nn.Scalar):
            weight.value = _number(file, file.tensors[weight.name])
            if math.isnan(weight.value):
                raise ModelFileError(
                    f"{file.path} is damaged: {weight.name} is not one F32 number. "
                    "Download or convert it again."
                )


def _number(file: ModelFile, tensor: TensorInfo) -> float:
    single = tensor.type is F32 and math.prod(tensor.shape) == 1
    return float(file.read(tensor).view("<f4")[0]) if single else math.nan


def _cache_scale(file: ModelFile, name: str) -> float:
    if (tensor := file.tensors.get(name)) is None:
        return 1.0
    if not 1e-30 < abs(scale := _number(file, tensor)) < 1e30:
        raise ModelFileError(
            f"{file.path} is damaged: {name} is not one F32 number that can scale a KV cache. "
            "Download or convert it again."
        )
    return scale


def _is_learned(model: nn.Model, name: str) -> bool:
    """Whether checkpoints have this scale as a weight, which then scales an adapter's term too."""
    return re.sub(r"\.\d+\.", ".{}.", name) in model.hf_names
