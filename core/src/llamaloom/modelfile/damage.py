"""Checks a model's weights for NaN and infinity (`--check-tensors`)."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..errors import ModelFileError, abridged
from ..ggml.types import dequantize
from ..system.host import default_threads
from ..system.progress import progress_bar
from .header import TensorInfo
from .model import ModelFile

_VALUES_PER_PIECE = 1 << 18


def find_damage(file: ModelFile, *, progress: bool = False) -> dict[str, str]:
    """What is wrong with each damaged tensor. A block with an invalid scale decodes to NaN."""
    tensors = [tensor for tensor in file.tensors.values() if tensor.type.holds_weights]
    damage: dict[str, str] = {}
    pool = ThreadPoolExecutor(default_threads())
    try:
        with progress_bar("Checking", sum(t.nbytes for t in tensors), "B", shown=progress) as done:
            findings = pool.map(lambda tensor: _examine(file, tensor), tensors)
            for tensor, finding in zip(tensors, findings, strict=True):
                damage |= {tensor.name: finding} if finding else {}
                done(tensor.nbytes)
    finally:
        pool.shutdown(cancel_futures=True)
    return damage


def refuse_damage(file: ModelFile) -> None:
    if damage := [f"{name} has {finding}" for name, finding in find_damage(file).items()]:
        raise ModelFileError(
            f"{file.path} is damaged: {abridged(damage)}. Download or convert it again."
        )


def _examine(file: ModelFile, tensor: TensorInfo) -> str | None:
    kind, count, first = tensor.type, 0, 0
    piece = np.empty(kind.nbytes((_VALUES_PER_PIECE,)), np.uint8)
    for start in range(0, tensor.nbytes, len(piece)):
        finite = np.isfinite(dequantize(file.read(tensor, piece, start=start), kind))
        if not finite.all():
            blocks = np.flatnonzero(~finite.reshape(-1, kind.block).all(1))
            first = first if count else start // kind.block_bytes + int(blocks[0])
            count += len(blocks)
    if not count:
        return None
    what = "NaN or infinite value" if kind.block == 1 else f"invalid {kind.name} block"
    return f"{count:,} {what}{'s' * (count > 1)}, from row {first * kind.block // tensor.shape[-1]}"
