"""Converts the tables that tokens look up: those too large to load at once, and those of ids."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...ggml.types import F32, I32
from ..gguf.tensors import TensorSource, Values
from .safetensors import StoredTensor


def large_table(name: str, shape: tuple[int, ...], shards: Sequence[StoredTensor]) -> TensorSource:
    """The shards' rows in order. Tokens that have no row take the first, as in transformers."""
    starts = [0, *itertools.accumulate(shard.shape[0] for shard in shards)]

    def rows(first: int, end: int) -> Values:
        parts = [
            shard.rows(max(first, start) - start, min(end, stop) - start)
            for shard, start, stop in zip(shards, starts, starts[1:], strict=False)
            if start < end and first < stop
        ]
        if end > starts[-1]:
            parts.append(shards[0].rows(0, 1).repeat(end - max(first, starts[-1]), 0))
        return np.concatenate(parts)

    return TensorSource(name, shape, F32, f"{shards[0].name} in {shards[0].path}", lambda: rows)


def table_of_ids(name: str, shape: tuple[int, ...], tensor: StoredTensor) -> TensorSource:
    def read(start: int, count: int) -> NDArray[np.uint8]:
        return tensor.integers().astype("<i4").reshape(-1).view(np.uint8)[start : start + count]

    def rows(first: int, end: int) -> Values:
        return tensor.integers()[first:end].astype(np.float32)

    origin = f"{tensor.name} in {tensor.path}"
    return TensorSource(name, shape, I32, origin, lambda: rows, read, fixed=True)
