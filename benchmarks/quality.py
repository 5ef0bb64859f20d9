"""How far a quantized file's predictions are from the F16 model's, on our kernels and on ggml's."""

from collections.abc import Iterable
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from llamaloom.config.options import LoadOptions
from llamaloom.engine.model import LoadedModel
from llamaloom.memory import Batch

from .models import as_quant, label, model_path

_TOKENS = 512
_TEXT = topics["objects"] + topics["execmodel"]


def report(models: Iterable[str], *, threads: int) -> None:
    print("\n| Model | Mean KL, our kernels | Mean KL, ggml's | Ratio |\n|---|---|---|---|")
    references: dict[str, NDArray[np.float64]] = {}
    for model in models:
        if (name := as_quant(model, "F16")) not in references:
            references[name] = _log_probabilities(name, threads, kernels=True)
        exact = references[name]
        ours, ggmls = (
            (np.exp(exact) * (exact - _log_probabilities(model, threads, kernels=on))).sum(1).mean()
            for on in (True, False)
        )
        print(f"| {label(model)} | {ours:.5f} | {ggmls:.5f} | {ours / ggmls:.2f} |", flush=True)


def _log_probabilities(name: str, threads: int, *, kernels: bool) -> NDArray[np.float64]:
    options = LoadOptions(n_ctx=_TOKENS, n_threads=threads, kernels=kernels)
    with closing(LoadedModel(model_path(name), options)) as model:
        rows = range(_TOKENS)
        batch = Batch(model.encode(_TEXT)[:_TOKENS], rows, [0] * _TOKENS, rows)
        logits = model.runner.run(batch).astype(np.float64)
    logits -= logits.max(1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(1, keepdims=True))
    return logits
