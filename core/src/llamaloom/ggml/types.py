"""ggml's tensor types, as the loaded library describes them, and conversion to and from them."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from .library import ffi, lib, text

# Real matrices span 38 bits within a row, and must pass unclipped.
_IMPORTANCE_BITS, _MIN_IMPORTANCE = 12, np.float32(2**-36)


@dataclass(frozen=True)
class TensorType:
    """A ggml tensor type: a float or integer type, or a quantization format."""

    id: int
    name: str
    """As llama.cpp's tools spell it: F16, Q4_K."""
    block: int
    """The number of values that are stored together."""
    block_bytes: int
    holds_weights: bool
    """False for the integer types and those that only carry activations."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block * self.block_bytes

    @property
    def bits(self) -> float:
        """Bits per weight."""
        return 8 * self.block_bytes / self.block

    @property
    def needs_importance(self) -> bool:
        return bool(lib.ggml_quantize_requires_imatrix(self.id))


def _read_types() -> dict[int, TensorType]:
    types = {}
    for id in range(lib.GGML_TYPE_COUNT):
        traits = lib.ggml_get_type_traits(id)
        if traits.blck_size:  # Retired types keep their number.
            holds_weights = bool(traits.to_float) or id == lib.GGML_TYPE_F32
            name = text(traits.type_name).upper()
            types[id] = TensorType(id, name, traits.blck_size, traits.type_size, holds_weights)
    return types


TYPES = _read_types()
TYPES_BY_NAME = {kind.name: kind for kind in TYPES.values()}
F32, F16, I8, I32, I64 = (TYPES_BY_NAME[name] for name in ("F32", "F16", "I8", "I32", "I64"))
F8_E4M3 = TYPES_BY_NAME["F8_E4M3"]


def quantize(
    values: NDArray[np.float32], kind: TensorType, importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """Encode rows of finite values. The GIL is released, so threads can share out the rows.

    `importance` weighs the error in each column.
    """
    if not kind.holds_weights or (kind.needs_importance and importance is None):
        raise InputError(f"Values cannot be encoded as {kind.name} here. Choose another type.")
    width = values.shape[-1]
    if width == 0 or width % kind.block:
        raise InputError(f"{kind.name} needs rows of a multiple of {kind.block}, not {width}.")
    source = ffi.from_buffer("float[]", np.ascontiguousarray(values, np.float32))
    data = np.empty((*values.shape[:-1], kind.nbytes((width,))), np.uint8)
    rows, weights = values.size // width, ffi.NULL
    if importance is not None:
        weights = ffi.from_buffer("float[]", tame(importance.reshape(width)))
    lib.ggml_quantize_chunk(kind.id, source, ffi.from_buffer(data), 0, rows, width, weights)
    return data


def tame(importance: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rescale an imatrix: ggml aborts if its sums overflow or vanish, and only ratios matter."""
    exponent = math.frexp(float(importance.max()))[1]
    return np.maximum(np.ldexp(importance, _IMPORTANCE_BITS - exponent), _MIN_IMPORTANCE)


def dequantize(data: NDArray[np.uint8], kind: TensorType) -> NDArray[np.float32]:
    """Decode whole blocks into a flat array."""
    if not kind.holds_weights or data.size % kind.block_bytes:
        raise InputError(f"{data.size} bytes cannot be decoded as {kind.name} values.")
    data = np.ascontiguousarray(data).reshape(-1)
    if kind is F32:
        return data.view(np.float32)
    values = np.empty(data.size // kind.block_bytes * kind.block, np.float32)
    decode = lib.ggml_get_type_traits(kind.id).to_float
    decode(ffi.from_buffer(data), ffi.from_buffer("float[]", values), values.size)
    return values
