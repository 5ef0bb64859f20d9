"""What a family is checked on: a GGUF file, and the results that it should give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..api.engine import Engine
from ..convert.hf.checkpoint import convert_checkpoint
from ..errors import InputError
from ..modelfile import ModelFile
from ..tools.commands.convert import quantize
from .checkpoints import save_random_model
from .peer import peer_rows
from .reference import SOURCE, Floats, Sample, generated_rows, random_tokens, row_errors, sample

PLAIN: dict[str, Any] = {"kernels": False, "flash_attn": False}
"""The options of `Engine` for ggml's plainest path."""
_LENGTH, _CONTEXT = 120, 256
_UNSTEADY, _MAX_DRAWS = 0.005, 30


@dataclass(frozen=True)
class Subject:
    """A model's file, with two token sequences and their expected results."""

    path: Path
    load: Mapping[str, Any]
    """The options of `Engine`."""
    write_q8_0: Callable[[Path], object]
    samples: list[Sample]
    generated: list[Floats]
    """Each sample's logits, if it grows token by token."""
    encoder: bool = False
    two_parts: bool = False
    """Whether it is an encoder-decoder."""

    def open(self, path: Path | None = None, **options: Any) -> Engine:
        return Engine(path or self.path, **{**self.load, **options})

    def rows(self, engine: Engine, tokens: list[int]) -> Floats:
        name = "embeddings" if self.encoder else "logits"
        return engine.intermediates(tokens, name)[name]


def from_config(
    config: Any, folder: Path, model_class: str | None, load: Mapping[str, Any]
) -> Subject:
    """A random model of a transformers config, with transformers' results."""
    checkpoint, path = folder / "checkpoint", folder / "model.gguf"
    model = save_random_model(config, checkpoint, model_class)
    windows = [getattr(config, name, None) or 0 for name in ("sliding_window", "local_attention")]
    lengths, defaults = _sizes(max(windows))
    samples = [sample(model, length, seed=seed) for seed, length in enumerate(lengths)]
    convert_checkpoint(checkpoint, path, quant="F32")
    return Subject(
        path,
        {**defaults, **load},
        lambda output: convert_checkpoint(checkpoint, output, quant="Q8_0"),
        samples,
        [generated_rows(model, one) for one in samples],
        encoder=not model.can_generate(),
        two_parts=config.is_encoder_decoder,
    )


def from_file(path: Path, load: Mapping[str, Any], *, peer: bool) -> Subject:
    """A GGUF file with llama.cpp's results, or without `peer` with those of our plainest path."""
    with ModelFile(path) as file:
        if any(tensor.type.block > 1 for tensor in file.tensors.values()):
            raise InputError(f"{path} is quantized. Check a file of F32, F16 or BF16 weights.")
        if any(name.startswith("dec.") for name in file.tensors):
            raise InputError(f"{path} is an encoder-decoder. Check it by its transformers type.")
        key = f"{file.metadata.get('general.architecture')}.attention.sliding_window"
        lengths, defaults = _sizes(int(file.metadata.get(key, 0)))
    subject = Subject(path, {**defaults, **load}, lambda to: quantize(path, to, "Q8_0"), [], [])
    exact = subject.open(**PLAIN, cache_type_k="f32", cache_type_v="f32")
    with exact, subject.open() as usual, subject.open(**PLAIN) as plain:
        subject = replace(subject, encoder="logits" not in exact.intermediate_names)
        samples = [
            _steady_sample(subject, exact, [usual, plain], length, seed)
            for seed, length in enumerate(lengths)
        ]
    if peer:
        options = {"context": subject.load["n_ctx"], "embeddings": subject.encoder, "exact": True}
        samples = [replace(one, rows=peer_rows(path, one.tokens, **options)) for one in samples]
    return replace(subject, samples=samples, generated=[one.rows for one in samples])


def _sizes(window: int) -> tuple[list[int], dict[str, Any]]:
    """The samples' lengths, which pass the sliding window, and the options that hold them."""
    length = max(_LENGTH, window + SOURCE)
    options = {"n_ctx": max(_CONTEXT, 2 * length), "n_threads": 1, "n_gpu_layers": 0}
    return [length, length - 7], options


def _steady_sample(
    subject: Subject, exact: Engine, rounding: list[Engine], length: int, seed: int
) -> Sample:
    """A token that an F16 KV cache changes, as when its experts almost tie, is drawn again."""
    random, tokens = random_tokens(length, seed)
    for _ in range(_MAX_DRAWS):
        drawn = tokens.tolist()
        rows = subject.rows(exact, drawn)
        errors = np.max([row_errors(subject.rows(one, drawn), rows) for one in rounding], axis=0)
        if not (unsteady := np.flatnonzero(errors > _UNSTEADY)).size:
            break
        tokens[unsteady[0]] = random.choice(tokens)
    return Sample(drawn, rows, [], None)
