"""Reads experts that a checkpoint stores in MXFP4.

NAME_blocks  (experts, outputs, blocks, 16)   two values in each byte, the first in the low half
NAME_scales  (experts, outputs, blocks)       each block's power of two, plus 127

DeepSeek V4 has each expert apart, as `X.weight` of (outputs, blocks * 16) and `X.scale`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...errors import ConversionError
from .files import DOWNLOAD_AGAIN, interpreting
from .safetensors import StoredTensor

_LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_LEVELS, -_LEVELS])
_PAIRS = np.stack([_VALUES[np.arange(256) & 15], _VALUES[np.arange(256) >> 4]], axis=1)


@dataclass(frozen=True)
class _Packed(StoredTensor):
    """MXFP4 experts, read in their unquantized shape.

    That is (experts, inputs, outputs), or for one expert (outputs, inputs).
    """

    scales: StoredTensor

    def read(self) -> NDArray[np.float32]:
        count = math.prod(self.shape)
        with interpreting(self.path), np.errstate(over="ignore"):
            blocks = np.fromfile(self.path, np.uint8, count // 2, offset=self.offset)
            scales = np.fromfile(self.scales.path, np.uint8, count // 32, offset=self.scales.offset)
            values = _PAIRS[blocks].reshape(-1, 32)
            np.ldexp(values, scales[:, None].astype(np.int32) - 127, out=values)
        if len(self.shape) == 2:
            return values.reshape(self.shape)
        experts, inputs, outputs = self.shape
        return values.reshape(experts, outputs, inputs).swapaxes(1, 2)


def _scale_of(name: str) -> str:
    return name.removesuffix("weight") + "scale"


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    joined = dict(tensors)
    for stored, blocks in tensors.items():
        name = stored.removesuffix("_blocks")
        if name != stored and (scales := joined.pop(f"{name}_scales", None)):
            in_bytes = blocks.dtype == scales.dtype == "U8"
            if not in_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, 16):
                raise ConversionError(f"{stored} in {blocks.path} is not MXFP4. {DOWNLOAD_AGAIN}")
            experts, outputs, count = scales.shape
            shape = experts, 32 * count, outputs
            joined[name] = _Packed(name, "MXFP4", shape, blocks.path, blocks.offset, scales)
            del joined[stored]
        elif blocks.dtype in ("I8", "U8") and (scales := joined.pop(_scale_of(stored), None)):
            fits = scales.dtype in ("F8_E8M0", "U8") and len(scales.shape) == 2
            if not fits or blocks.shape != (scales.shape[0], 16 * scales.shape[1]):
                raise ConversionError(f"{stored} in {blocks.path} is not MXFP4. {DOWNLOAD_AGAIN}")
            matrix = scales.shape[0], 32 * scales.shape[1]
            joined[stored] = _Packed(stored, "MXFP4", matrix, blocks.path, blocks.offset, scales)
    return joined
