"""Reads weights that compressed-tensors stores as symmetric INT4, as in Kimi K2.5's experts.

NAME_packed  (rows, columns / 8) of I32   eight values, each plus 8, the first in the lowest bits
NAME_scale   (rows, groups)               a factor for each group of a row's values
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import ConversionError
from .files import DOWNLOAD_AGAIN, interpreting
from .safetensors import FLOAT_TYPES, StoredTensor

_PAIRS = np.stack([np.arange(256) & 15, np.arange(256) >> 4], axis=1).astype(np.float32) - 8


@dataclass(frozen=True)
class _Packed(StoredTensor):
    """An INT4 matrix, with its unquantized shape and its scales' type."""

    scales: StoredTensor

    def read(self) -> NDArray[np.float32]:
        rows, columns = self.shape
        with interpreting(self.path), np.errstate(all="ignore"):
            packed = np.fromfile(self.path, np.uint8, rows * columns // 2, offset=self.offset)
            values = _PAIRS[packed].reshape(*self.scales.shape, -1)
            values *= self.scales.read()[..., None]
        return values.reshape(self.shape)

    def rows(self, first: int, end: int) -> NDArray[np.float32]:
        raise ConversionError(f"The table {self.name} is INT4. Use the original checkpoint.")


def is_int4(quantization: Mapping[str, Any]) -> bool:
    """Whether all that a `quantization_config` quantizes is in this form."""
    if quantization.get("format") != "pack-quantized" or quantization.get("transform_config"):
        return False
    return all(
        (scheme["num_bits"], scheme.get("type", "int")) == (4, "int")
        and scheme.get("symmetric", True)
        and scheme.get("actorder") in (None, False, "weight", "static")
        for scheme in _schemes(quantization)
    )


def join_int4(
    tensors: Mapping[str, StoredTensor], quantization: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    joined = dict(tensors)
    if not is_int4(quantization):
        return joined
    sizes = [scheme.get("group_size") for scheme in _schemes(quantization)]
    for stored, packed in tensors.items():
        if (name := stored.removesuffix("_packed")) == stored:
            continue
        scales = joined.pop(f"{name}_scale", None)
        if not (scales and _fit(packed, scales, sizes)):
            raise ConversionError(
                f"{stored} in {packed.path} has no scales that fit it. {DOWNLOAD_AGAIN}"
            )
        shape = packed.shape[0], 8 * packed.shape[1]
        joined[name] = _Packed(name, scales.dtype, shape, packed.path, packed.offset, scales)
        joined.pop(f"{name}_shape", None)
        del joined[stored]
    return joined


def _schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group["weights"] for group in quantization["config_groups"].values()]


def _fit(packed: StoredTensor, scales: StoredTensor, group_sizes: list[Any]) -> bool:
    match packed.dtype, packed.shape, scales.shape:
        case "I32", [rows, words], [height, groups] if rows == height and rows and groups:
            whole = groups == 1 or 8 * words / groups in group_sizes
            return whole and scales.dtype in FLOAT_TYPES
    return False
