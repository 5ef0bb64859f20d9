"""How far a quantized file's predictions are from the F16 model's, on our kernels and on ggml's."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from llamaloom.config.options import LoadOptions
from llamaloom.engine.model import LoadedModel
from llamaloom.memory import Batch

from .models import as_quant, label, model_path

_TOKENS = 256
_PASSAGES = ("objects", "execmodel", "calls", "assignment", "formatstrings", "debugger")


def report(models: Iterable[str], *, threads: int) -> None:
    print("\n| Model | Mean KL, our kernels | Mean KL, ggml's | Ratio |\n|---|---|---|---|")
    references: dict[str, list[NDArray[np.float64]]] = {}
    for model in models:
        if (name := as_quant(model, "F16")) not in references:
            references = {name: list(_predictions(name, threads, kernels=True))}
        ours, ggmls = (
            _divergence(references[name], _predictions(model, threads, kernels=on))
            for on in (True, False)
        )
        print(f"| {label(model)} | {ours:.5f} | {ggmls:.5f} | {ours / ggmls:.2f} |", flush=True)


def _divergence(
    exact: Iterable[NDArray[np.float64]], rounded: Iterable[NDArray[np.float64]]
) -> float:
    each = [(np.exp(p) * (p - q)).sum(1) for p, q in zip(exact, rounded, strict=True)]
    return float(np.mean(each))


def _predictions(name: str, threads: int, *, kernels: bool) -> Iterator[NDArray[np.float64]]:
    """The log-probabilities after each token of each passage."""
    options = LoadOptions(n_ctx=_TOKENS, n_threads=threads, kernels=kernels)
    with closing(LoadedModel(model_path(name), options)) as model:
        for passage in _PASSAGES:
            rows = range(_TOKENS)
            batch = Batch(model.encode(topics[passage])[:_TOKENS], rows, [0] * _TOKENS, rows)
            logits = model.runner.run(batch).astype(np.float64)
            model.runner.pages.truncate(0, 0)
            logits -= logits.max(1, keepdims=True)
            logits -= np.log(np.exp(logits).sum(1, keepdims=True))
            yield logits
