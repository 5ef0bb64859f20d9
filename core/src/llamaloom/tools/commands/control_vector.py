"""`control_vector`: makes a control vector from pairs of contrasting prompts."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ...config.validation import PathName, checked
from ...convert.gguf.file_kinds import CONTROL_VECTOR, check_gguf_kind
from ...convert.gguf.header import I32, encode
from ...convert.gguf.output import check_output, within
from ...convert.gguf.tensors import OutputTensor, TensorSource, Values
from ...convert.gguf.writer import Destination, Written, make_shards, write_gguf
from ...engine.model import LoadedModel
from ...engine.requests.pooling_request import PoolingRequest
from ...errors import ComputeError, InputError, UnsupportedError
from ...ggml.types import F32
from ...runtime.loading.model_loader import architecture_name
from ...system.progress import progress_bar
from ..chunks import load_unbatched

USUAL_OUTPUT = "control_vector.gguf"


class _Differences:
    """The differences in one layer's output between each pair's prompts, token by token."""

    def __init__(self, width: int, *, pca: bool) -> None:
        self._sum, self._pca = np.zeros(width), pca
        self._rows = np.empty((0, width), np.float32)

    def add(self, rows: Values) -> None:
        self._sum += rows.sum(0, np.float64)
        if self._pca:
            self._rows = np.concatenate([self._rows, rows[rows.any(1)]])
            if len(self._rows) > 2 * len(self._sum):  # A square has the same principal axes.
                self._rows = np.asarray(np.linalg.qr(self._rows, "r"), np.float32)

    def direction(self) -> Values:
        """Of length 1, and on the positive prompts' side."""
        axis: NDArray[np.float64] = self._sum
        if len(rows := self._rows.astype(np.float64)):
            axis = np.linalg.eigh(rows @ rows.T)[1][:, -1] @ rows
            axis *= 1 if axis @ self._sum >= 0 else -1
        return (axis / (np.linalg.norm(axis) or 1)).astype(np.float32)


@checked
def control_vector(
    model: PathName,
    positive: Sequence[str],
    negative: Sequence[str],
    output: PathName = USUAL_OUTPUT,
    *,
    method: Literal["pca", "mean"] = "pca",
    progress: bool = False,
    **options: Any,
) -> Written:
    """Write the directions in which each block's output moves from negative to positive prompts.

    Prompts of the same index are a pair, and may hold special tokens. `options` are those of
    loading a model.
    """
    if len(positive) != len(negative) or not positive:
        raise InputError(
            f"There are {len(positive)} positive prompts and {len(negative)} negative ones. "
            "Give at least one pair, and as many of each."
        )
    path = within(output, USUAL_OUTPUT)
    with contextlib.closing(load_unbatched(model, options, progress=progress)) as loaded:
        check_output(path, loaded.file.files)
        check_gguf_kind(path, CONTROL_VECTOR)
        pairs = [_tokens(loaded, *pair) for pair in enumerate(zip(positive, negative, strict=True))]
        if not (pairs := [pair for pair in pairs if pair[0] != pair[1]]):
            raise InputError("The positive prompts are the same as the negative. Make them differ.")
        directions = _directions(loaded, pairs, pca=method == "pca", progress=progress)
    count = "controlvector.layer_count"
    metadata = {
        "general.architecture": "controlvector",
        "controlvector.model_hint": architecture_name(loaded.file),
        count: encode(count, len(directions), I32),
    }
    # As in llama-cvector-generator, what one block gave is added after the next.
    rows = {f"direction.{number}": row for number, row in enumerate(directions, 1)}
    sources = [TensorSource.whole(n, row.shape, F32, row.copy, origin=n) for n, row in rows.items()]
    shards = make_shards(metadata, [OutputTensor(source, F32) for source in sources])
    return write_gguf(Destination(path), shards, label="Writing")


def _tokens(model: LoadedModel, index: int, pair: tuple[str, str]) -> list[list[int]]:
    """The shorter is padded with spaces."""
    both = [model.encode(text, special=True) for text in pair]
    for side, tokens in zip(("Positive", "Negative"), both, strict=True):
        model.check_length(tokens, what=f"{side} prompt {index + 1}")
    space = model.encode(" ", add_special=False)[-1:]
    return [
        tokens + (space or tokens[-1:]) * (max(map(len, both)) - len(tokens)) for tokens in both
    ]


def _directions(
    model: LoadedModel, pairs: Sequence[list[list[int]]], *, pca: bool, progress: bool
) -> list[Values]:
    shapes = model.runner.plan.signature.shapes
    blocks = itertools.takewhile(shapes.__contains__, map("blk.{}".format, itertools.count()))
    if not (names := tuple(blocks)[:-1]):
        raise UnsupportedError(
            f"A control vector needs a single stack of two blocks or more, which {model.file.path} "
            "does not have."
        )
    layers = [_Differences(shapes[name][-1], pca=pca) for name in names]
    with progress_bar("Running", len(pairs), "pair", shown=progress) as advance:
        for pair in pairs:
            positive, negative = (PoolingRequest(one, range(len(one)), names) for one in pair)
            model.run([positive, negative])
            for layer, plus, minus in zip(layers, positive.results, negative.results, strict=True):
                if not (np.isfinite(plus).all() and np.isfinite(minus).all()):
                    raise ComputeError("The model's results are not numbers. Try --check-tensors.")
                # A direction is added to each of several residual streams, so it is their mean.
                layer.add((plus - minus).reshape(len(plus), -1, plus.shape[-1]).mean(1))
            advance(1)
    return [layer.direction() for layer in layers]
