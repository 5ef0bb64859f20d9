"""Reads which matrices of a file must not be multiplied by 4-bit activations.

GPUs with FP4 instructions round the inputs of MXFP4 and NVFP4 matrices to 4 bits, which harms a
matrix that was calibrated for wider ones.
"""

import numpy as np

from ... import nn
from ...errors import ModelFileError
from ...modelfile import ModelFile
from ...nn.layers import MatrixLayer

_NAMES, _ALLOWED = "general.tensor_extra.name", "general.tensor_extra.prec_a4"


def bind_activation_precision(model: nn.Model, file: ModelFile) -> None:
    """Set `four_bit_activations` of each layer that the file lists. Weights must be bound."""
    if _NAMES not in file.metadata:
        return
    names, allowed = _listed(file, _NAMES, str), _listed(file, _ALLOWED, bool)
    if len(names) != len(allowed):
        raise ModelFileError(
            f"{file.path} has {len(names)} entries in {_NAMES}, and {len(allowed)} in {_ALLOWED}. "
            "Convert the model again."
        )
    forbidden = {name for name, allows in zip(names, allowed, strict=True) if not allows}
    for layer in model.layers_of(MatrixLayer):
        if (weight := vars(layer).get("weight")) and weight.name in forbidden:
            layer.four_bit_activations = False


def _listed(file: ModelFile, key: str, kind: type) -> list[object]:
    value = file.metadata.get(key)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not (isinstance(value, list) and all(isinstance(one, kind) for one in value)):
        raise ModelFileError(
            f"In {file.path}, {key} must be a list of {kind.__name__}. Convert the model again."
        )
    return value
