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

_TOKENS, _DEPTH, _SCORED = 256, 8192, 2048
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


def report_at_depth(model: str, *, threads: int) -> None:
    """The reference has F16 weights, and ggml's unfused attention on an F32 KV cache."""
    print("\n| Model | KV cache | Mean KL, our kernels | Mean KL, ggml's | Ratio |")
    print("|---" * 5 + "|")
    whole = as_quant(model, "F16")
    exact = list(_at_depth(whole, threads, "f32", flash_attn=False))
    for name, cache in (whole, "f16"), (model, "f16"), (model, "q8_0"), (model, "q4_0"):
        ours, ggmls = (
            _divergence(exact, _at_depth(name, threads, cache, kernels=on)) for on in (True, False)
        )
        cells = label(name), cache, f"{ours:.3g}", f"{ggmls:.3g}", f"{ours / ggmls:.2f}"
        print(f"| {' | '.join(cells)} |", flush=True)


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
            yield _log_softmax(model.runner.run(batch))
            model.runner.pages.truncate(0, 0)


def _at_depth(
    name: str, threads: int, cache: str, *, kernels: bool = True, flash_attn: bool = True
) -> Iterator[NDArray[np.float64]]:
    """The log-probabilities after each of the last tokens of one long text."""
    options = LoadOptions(
        n_ctx=_DEPTH,
        n_threads=threads,
        cache_type_k=cache,
        cache_type_v=cache,
        kernels=kernels,
        flash_attn=flash_attn,
    )
    with closing(LoadedModel(model_path(name), options)) as model:
        tokens = model.encode(topics["specialnames"])
        for start in range(0, _DEPTH, _TOKENS):
            rows = range(_TOKENS if start >= _DEPTH - _SCORED else 0)
            positions = range(start, start + _TOKENS)
            batch = Batch(tokens[start : positions.stop], positions, [0] * _TOKENS, rows)
            logits = model.runner.run(batch)
            if rows:
                yield _log_softmax(logits)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
