"""Gives each matrix that is written as F8_E4M3 a scale, as llama.cpp's FP8 files have.

NAME.weight    the values divided by the scale, within ±448
NAME.scale     F32: one number, or one for each expert
"""

import dataclasses
import re
from collections.abc import Collection, Sequence

import numpy as np

from ...ggml.types import F8_E4M3, F32, TYPES_BY_NAME
from ..gguf.tensors import OutputTensor, Rows, TensorSource, Values

_LARGEST = np.float32(448)
_VALUES_PER_PIECE = 1 << 20
# The matrices whose scales llama.cpp reads.
_SCALABLE = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta)))\.weight"
)
_UNSCALED_IF_LATENT = re.compile(r"(output|blk\.\d+\.attn_q)\.weight")


def with_fp8_scales(tensors: Sequence[OutputTensor]) -> list[OutputTensor]:
    """The tensors, and after them the new scales. A matrix that cannot have one becomes BF16."""
    names = {tensor.source.name for tensor in tensors}
    scalable, matrices, scales = _scalable(names), [], []
    for tensor in tensors:
        source = tensor.source
        scale_name = source.name.removesuffix("weight") + "scale"
        if tensor.type is not F8_E4M3 or source.type is F8_E4M3:
            matrices.append(tensor)
        elif scale_name in names or source.name not in scalable:
            matrices.append(dataclasses.replace(tensor, type=TYPES_BY_NAME["BF16"]))
        else:
            scaled = _ScaledMatrix(source)
            divided = dataclasses.replace(source, open=scaled.open, read=None)
            matrices.append(OutputTensor(divided, F8_E4M3))
            shape, origin = source.matrices[:1], source.origin
            scale = TensorSource.whole(scale_name, shape, F32, scaled.scales, origin=origin)
            scales.append(OutputTensor(scale, F32))
    return matrices + scales


def _scalable(names: Collection[str]) -> set[str]:
    """The matrices whose scales llama.cpp reads and applies."""
    # It skips the layers for multi-token prediction, and then refuses the scales that are left.
    drafting = tuple({name.partition("nextn.")[0] for name in names if ".nextn." in name})
    latent = any(name.endswith(".attn_kv_a_mqa.weight") for name in names)
    return {
        name
        for name in filter(_SCALABLE.fullmatch, names)
        if not (name.startswith(drafting) or (latent and _UNSCALED_IF_LATENT.fullmatch(name)))
    }


class _ScaledMatrix:
    """A matrix, or one for each expert, whose scales are found when it is first read."""

    def __init__(self, source: TensorSource) -> None:
        self._source = source
        self._scales: Values | None = None

    def open(self) -> Rows:
        rows, height = self._source.open(), self._source.matrices[1]
        scales = self.scales(rows)

        def divided(first: int, end: int) -> Values:
            with np.errstate(all="ignore"):  # The writer refuses what is not finite.
                return rows(first, end) / scales[np.arange(first, end) // height, None]

        return divided

    def scales(self, rows: Rows | None = None) -> Values:
        if self._scales is None:
            peaks = self._peaks(rows or self._source.open())
            self._scales = np.maximum(peaks / _LARGEST, np.finfo(np.float32).tiny)
            if self._source.fp8_scales:
                # With the checkpoint's own, no bit is lost. A family may have rescaled the values.
                own = np.broadcast_to(self._source.fp8_scales(), peaks.shape)
                fits = (peaks <= own * _LARGEST) & (own > 0)
                self._scales = np.where(fits, own, self._scales)
        return self._scales

    def _peaks(self, rows: Rows) -> Values:
        count, height = self._source.matrices
        step = max(1, _VALUES_PER_PIECE // self._source.shape[-1])
        peaks = np.zeros(count, np.float32)
        for matrix in range(count):
            end = (matrix + 1) * height
            for first in range(end - height, end, step):
                piece = rows(first, min(first + step, end))
                peaks[matrix] = np.maximum(peaks[matrix], np.abs(piece).max())
        return peaks
