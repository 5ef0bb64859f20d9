"""Runs a text by llama.cpp's method: in separate chunks, of which the second half is scored."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..config.options import SERVING_OPTIONS, LoadOptions
from ..config.validation import PathName, validate
from ..engine.model import LoadedModel
from ..errors import InputError, UnsupportedError
from ..hub import find_model, is_hub_model
from ..memory import Batch
from ..system.text import read_text

Row = NDArray[np.float32]
TokenChunks = NDArray[np.int32]
"""(chunks, tokens), as the text has them."""
DEFAULT_CHUNK_SIZE = 512
_MIN_CHUNK_SIZE = 4


def given_text(file: PathName | None, text: str | None) -> tuple[str, str]:
    """The text, and what to call it."""
    if (file is None) == (text is None):
        raise InputError("Give either a file (-f) or a text (-p).")
    return (text or "", "The text") if file is None else (read_text(file), str(file))


def find_pinned(name: PathName, options: Mapping[str, Any], *, progress: bool) -> Path:
    """The GGUF file of a model, converted with the pins among the `options` for loading."""
    pins = validate(LoadOptions, {"plugins": options.get("plugins", [])}).plugins
    return find_model(name, plugins=pins, progress=progress)


def find_base(name: PathName, options: Mapping[str, Any], *, progress: bool) -> Path:
    """A folder or a repository stands for F16 here, unless it is followed by `:QUANT`."""
    text = os.fspath(name)
    unspecified = os.path.isdir(text) or (is_hub_model(name) and ":" not in text)
    return find_pinned(f"{text}:F16" if unspecified else name, options, progress=progress)


def load_unbatched(name: PathName, options: Mapping[str, Any], *, progress: bool) -> LoadedModel:
    if idle := [option for option in SERVING_OPTIONS if option in options]:
        raise InputError(f"{idle[0]} has no effect here. Leave it out.")
    checked = validate(LoadOptions, {**options, "n_parallel": 1})
    return LoadedModel(find_model(name, plugins=checked.plugins, progress=progress), checked)


def load(
    model: PathName, chunk_size: int, options: Mapping[str, Any], *, progress: bool
) -> contextlib.closing[LoadedModel]:
    if chunk_size < _MIN_CHUNK_SIZE:
        raise InputError(f"A chunk (-c) needs at least {_MIN_CHUNK_SIZE} tokens, not {chunk_size}.")
    loaded = load_unbatched(model, {**options, "n_ctx": chunk_size}, progress=progress)
    plan = loaded.runner.plan
    most = plan.context if plan.model.causal else min(plan.context, plan.max_batch_tokens)
    if plan.model.is_encoder_decoder or most < chunk_size:
        loaded.close()
        if plan.model.is_encoder_decoder:
            raise UnsupportedError(
                "An encoder-decoder cannot be run over chunks of a text. Use Engine.score."
            )
        raise InputError(f"{model} takes {most} tokens at once. Lower the chunk (-c) to that.")
    return contextlib.closing(loaded)


def cut(
    tokens: Sequence[int], chunk_size: int, *, source: str, first: int = 0, most: int = -1
) -> TokenChunks:
    count = len(tokens) // chunk_size
    if count <= first:
        wanted = f"{first + 1} chunks" if first else "one chunk"
        raise InputError(
            f"{source} has {len(tokens):,} tokens, which is too short for {wanted} "
            f"of {chunk_size:,}. Use a longer text, or a smaller chunk (-c)."
        )
    chunks = np.array(tokens[: count * chunk_size], np.int32).reshape(count, chunk_size)[first:]
    return chunks[:most] if most > 0 else chunks


def targets(chunk: NDArray[np.int32]) -> NDArray[np.int32]:
    """The tokens that are scored."""
    return chunk[len(chunk) // 2 + 1 :]


def predict(
    model: LoadedModel,
    chunk: NDArray[np.int32],
    *,
    run: Callable[[Batch], Row] | None = None,
    scored: bool = True,
) -> Iterator[Row]:
    """The logits before each of the targets. The chunk has run when they end."""
    tokens, step = chunk.tolist(), model.runner.plan.max_batch_tokens
    if model.tokenizer.adds_bos and model.tokenizer.bos is not None:
        tokens[0] = model.tokenizer.bos
    wanted = range(len(tokens) // 2, len(tokens) - 1) if scored else range(0)
    model.runner.pages.truncate(0, 0)
    for start in range(0, len(tokens), step):
        places = range(start, min(start + step, len(tokens)))
        outputs = [place - start for place in places if place in wanted]
        batch = Batch(tokens[start : places.stop], places, [0] * len(places), outputs)
        yield from (run or model.runner.run)(batch)
