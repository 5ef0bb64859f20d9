"""Reads weights that a checkpoint stores in FP8, beside their scales.

NAME                            (..., rows, columns)
NAME_scale or NAME_scale_inv    one factor for the tensor, for each row, or for each block

DeepSeek V4 has `X.scale` beside `X.weight`. The shards of a table share one `X.weight_scale`.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ConversionError
from .files import DOWNLOAD_AGAIN
from .safetensors import FLOAT_TYPES, StoredTensor

# They are for engines that also round activations, keys and values to FP8.
_IDLE = re.compile(r".*[._](input|activation|k|v|kv|q|prob)_scale(_ub)?")
_SHARD = re.compile(r"\.shard_\d+(?=\.weight$)")


@dataclass(frozen=True)
class _Scaled(StoredTensor):
    scales: StoredTensor
    block: tuple[int, int]

    def read(self) -> NDArray[np.float32]:
        values, (height, width) = super().read(), self.block
        rows, columns = self.shape[-2:]
        matrices = values.reshape(-1, rows, columns)
        grids = self.scales.read().reshape(-1, -(-rows // height), -(-columns // width))
        with np.errstate(all="ignore"):
            for index, matrix in enumerate(matrices):
                for band, factors in enumerate(grids[index % len(grids)]):
                    matrix[band * height : (band + 1) * height] *= factors.repeat(width)[:columns]
        return values

    def rows(self, first: int, end: int) -> NDArray[np.float32]:
        (height, width), columns = self.block, self.shape[-1]
        grid = self.scales.read().reshape(-1, -(-columns // width))
        factors = grid[np.arange(first, end) // height].repeat(width, 1)[:, :columns]
        with np.errstate(all="ignore"):
            return np.multiply(super().rows(first, end), factors, dtype=np.float32)


def whole_scales(tensors: Sequence[StoredTensor]) -> Callable[[], NDArray[np.float32]] | None:
    """A reader of their scales, if each is in F8_E4M3 with a single one."""
    scales = [
        one.scales
        for one in tensors
        if isinstance(one, _Scaled) and one.dtype == "F8_E4M3" and math.prod(one.scales.shape) == 1
    ]
    if len(scales) < len(tensors):
        return None
    return lambda: np.concatenate([one.read().reshape(1) for one in scales])


def is_fp8(quantization: Mapping[str, Any]) -> bool:
    return (
        quantization.get("quant_method") in ("fp8", "fbgemm_fp8")
        or quantization.get("format") == "float-quantized"
        or quantization.get("quant_algo") == "FP8"
    )


def join_fp8(
    tensors: Mapping[str, StoredTensor], quantization: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    if not is_fp8(quantization):
        return dict(tensors)
    joined = {name: tensor for name, tensor in tensors.items() if not _IDLE.fullmatch(name)}
    for name, tensor in tensors.items():
        if tensor.dtype not in ("F8_E4M3", "F8_E5M2") or len(tensor.shape) < 2:
            continue
        whole = _SHARD.sub("", name)
        places = (
            f"{name}_scale_inv",
            f"{name}_scale",
            f"{whole}_scale",
            name.removesuffix("weight") + "scale",
        )
        place = next((one for one in places if one in tensors), "")
        joined.pop(place, None)
        scales = tensors.get(place)
        block = scales and _block(tensor, scales, quantization.get("weight_block_size"))
        if not (scales and block):
            raise ConversionError(
                f"{name} in {tensor.path} is FP8, but has no scales that fit it. {DOWNLOAD_AGAIN}"
            )
        joined[name] = _Scaled(**vars(tensor), scales=scales, block=block)
    return joined


def _block(tensor: StoredTensor, scales: StoredTensor, stated: Any) -> tuple[int, int] | None:
    """The rows and columns that share a factor."""
    *outer, rows, columns = tensor.shape
    shape = (*outer, 1, 1) if math.prod(scales.shape) == 1 else scales.shape
    shape += (1,) * (len(tensor.shape) - len(shape))
    if scales.dtype not in FLOAT_TYPES or list(shape[:-2]) != outer or 0 in shape + tensor.shape:
        return None
    match stated:
        case [int(height), int(width)] if min(height, width) > 0:
            if shape[-2:] == (-(-rows // height), -(-columns // width)):
                return min(height, rows), min(width, columns)
            if min(shape[-2:]) > 1:  # Blocks of that size, but in some other arrangement.
                return None
    if rows % shape[-2] or columns % shape[-1]:
        return None
    return rows // shape[-2], columns // shape[-1]
