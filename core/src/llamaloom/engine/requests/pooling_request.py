"""Requests that sample nothing: embeddings, reranking scores, logits and intermediates."""

from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np

from ...errors import ComputeError, ContextOverflowError, InputError
from ..model import LoadedModel
from .base import Floats, Request
from .embedding_inputs import EncodedInput, InputEncoder, Truncation, embedding_settings

Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
"""In the order of their numbers in GGUF."""
_SMALLEST_PROBABILITY = float(np.finfo(np.float32).smallest_subnormal)


class PoolingRequest(Request):
    """A request that collects each named output's rows, and puts them through `reduce`."""

    results: list[Floats]

    def __init__(
        self,
        tokens: list[int],
        output_positions: range,
        names: tuple[str, ...] = ("logits",),
        reduce: Callable[[Floats], Floats] = lambda rows: rows,
    ) -> None:
        super().__init__(tokens, output_positions)
        self.output_names, self._reduce = names, reduce
        self._chunks: list[list[Floats]] = []

    def on_outputs(self, position: int, results: list[Floats]) -> None:
        self._chunks.append(results)
        if not self.output_positions:
            chunks, self._chunks = self._chunks, []
            self.results = [self._reduce(np.concatenate(c)) for c in zip(*chunks, strict=True)]


def own_pooling(model: LoadedModel) -> Pooling | None:
    plan = model.runner.plan
    if plan.model.config.pooling is not None:
        return POOLINGS[int(plan.model.config.pooling)]
    return "rank" if "scores" in plan.signature.shapes else None


def result_width(model: LoadedModel, pooling: Pooling, dimensions: int | None = None) -> int:
    """The number of values in a text's embedding, or of its scores."""
    model.require(name := _result_name(pooling))
    width = model.runner.plan.signature.shapes[name][-1]
    if dimensions is None:
        kept = None if pooling in ("none", "rank") else embedding_settings(model).truncate_dim
        return min(width, kept or width)
    if pooling == "rank":
        raise InputError("dimensions is for embeddings, and the pooling rank gives scores.")
    if not (isinstance(dimensions, int | np.integer) and 0 < dimensions <= width):
        raise InputError(f"dimensions is {dimensions!r:.40}. Give a number from 1 to {width}.")
    return dimensions


def embeddings(
    model: LoadedModel,
    inputs: Sequence[str | list[int]],
    *,
    pooling: Pooling,
    normalize: bool,
    truncate: bool | Truncation,
    prompt_name: str | None = None,
    dimensions: int | None = None,
) -> list[PoolingRequest]:
    """The requests that embed texts or lists of tokens. Scores are never normalized."""
    if pooling not in POOLINGS:
        raise InputError(f"pooling is {pooling!r:.40}. Use one of {', '.join(POOLINGS)}.")
    width = result_width(model, pooling, dimensions)
    if prompt_name is not None and not all(isinstance(one, str) for one in inputs):
        raise InputError("prompt_name is for texts, and token ids are embedded as they are.")
    encoded = list(map(InputEncoder(model, truncate, prompt_name).single, inputs))
    return _pooling_requests(model, encoded, pooling, width, normalize=normalize)


def pairs(
    model: LoadedModel, query: str, documents: Sequence[str], *, truncate: bool | Truncation
) -> list[PoolingRequest]:
    """The requests that score each document against the query."""
    model.require("scores")
    inputs = InputEncoder(model, truncate).pairs(query, documents)
    return _pooling_requests(model, inputs, "rank", result_width(model, "rank"), normalize=False)


def relevance(model: LoadedModel, scores: Floats, *, raw: bool) -> float:
    """The probability of a pair's first label, or with `raw` its logit."""
    values = scores.astype(np.float64)
    if model.runner.definition.model.gives_probabilities:
        first, others = np.maximum([values[0], values[1:].sum()], _SMALLEST_PROBABILITY)
        return float(np.log(first / others) if raw else values[0])
    total = np.logaddexp.reduce(values if len(values) > 1 else [values[0], 0])
    return float(values[0] if raw else np.exp(values[0] - total))


def _result_name(pooling: Pooling) -> str:
    return "scores" if pooling == "rank" else "embeddings"


def _pooling_requests(
    model: LoadedModel,
    inputs: Sequence[EncodedInput],
    pooling: Pooling,
    width: int,
    *,
    normalize: bool,
) -> list[PoolingRequest]:
    plan, name = model.runner.plan, _result_name(pooling)

    def reduce(rows: Floats) -> Floats:
        rows = rows[:, :width]
        pooled = rows if pooling == "none" else rows.mean(0, dtype=np.float64).astype(np.float32)
        if not np.isfinite(pooled).all():
            raise ComputeError(f"The model's {name} are not finite. Its weights may be damaged.")
        if normalize and pooling != "rank":
            pooled /= np.maximum(np.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)
        return pooled

    requests = []
    for index, given in enumerate(inputs):
        count = len(given.tokens)
        what = f"The input at index {index}" if len(inputs) > 1 else "The input"
        try:
            model.check_length(given.tokens, what=what)
        except ContextOverflowError as error:
            error.args = (f"{error} With the option truncate, it is cut to fit.",)
            raise
        wanted = range(0 if pooling == "none" else min(given.unpooled, count - 1), count)
        if pooling not in ("none", "mean"):
            last = pooling == "last" or (pooling == "rank" and plan.model.causal)
            wanted = wanted[-1:] if last else wanted[:1]
        requests.append(request := PoolingRequest(given.tokens, wanted, (name,), reduce))
        if given.second is not None and plan.signature.limits.get("segments", 0) > 1:
            request.segments = [0] * given.second + [1] * (count - given.second)
    return requests
