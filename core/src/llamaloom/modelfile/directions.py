"""A control vector in llama.cpp's GGUF form: `direction.N` is added to the output of block N."""

import os
import re

import numpy as np
from numpy.typing import NDArray

from ..errors import ModelFileError, ModelNotFoundError, UnsupportedError
from ..ggml.types import F32
from .header import TensorInfo
from .model import ModelFile

_NAME = re.compile(r"direction\.([0-9]+)")


def read_directions(
    path: str | os.PathLike[str], *, layers: int, width: int
) -> NDArray[np.float32]:
    """A row for each block of the model, which is zero if the file has none for it."""
    if not os.path.exists(path):
        raise ModelNotFoundError(f"The control vector {path} does not exist. Check the path.")
    rows = np.zeros((layers, width), np.float32)
    with ModelFile(path) as file:
        if str(file.metadata.get("general.type")) == "adapter":
            raise ModelFileError(f"{path} is a LoRA adapter, not a control vector. Use --lora.")
        if not file.tensors:
            raise ModelFileError(f"{path} is not a control vector: it has no tensors.")
        for tensor in file.tensors.values():
            layer = _layer_of(tensor, layers, width)
            values = file.read(tensor).view(np.float32)
            if not np.isfinite(values).all():
                raise ModelFileError(
                    f"{path} is damaged: {tensor.name} holds NaN or infinite values. Make it again."
                )
            rows[layer] += values
    return rows


def _layer_of(tensor: TensorInfo, layers: int, width: int) -> int:
    path, name = tensor.path, tensor.name
    if not (match := _NAME.fullmatch(name)):
        raise ModelFileError(
            f"{path} is not a control vector: it has the tensor {name}, where direction.N is "
            "expected. Make one with `llamaloom control-vector`."
        )
    if tensor.type is not F32:
        raise UnsupportedError(f"In {path}, {name} is {tensor.type.name}. It must be F32.")
    if tensor.shape != (1,) * (len(tensor.shape) - 1) + (width,):
        cause = f"{name} has the shape {tensor.shape}, and the model is {width} wide"
    elif int(match[1]) >= layers:
        cause = f"it has {name}, and the model's last block is {layers - 1}"
    else:
        return int(match[1])
    raise ModelFileError(
        f"The control vector {path} does not fit this model: {cause}. "
        "Use the model that it was made with."
    )
