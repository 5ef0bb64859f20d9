"""Compares a family's graph and converter with transformers and with llama.cpp."""

import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..api.engine import Engine
from ..convert.hf.checkpoint import convert_checkpoint
from ..errors import LlamaloomError
from .checkpoints import save_random_model
from .libraries import library
from .peer import peer_rows
from .reference import SOURCE, Floats, Sample, generated_rows, sample

TOLERANCE = 0.01
_MAX_WEIGHT_ERROR = 0.25  # Of the median row. Right 8-bit weights cause 1% to 13% in these models.
_LENGTH, _SMALL_BATCH, _CONTEXT = 120, 16, 256


class Mismatch(LlamaloomError, AssertionError):
    """A check's results differ from the reference."""


def check_family(
    config: Any,
    *,
    model_class: str | None = None,
    peer: bool | None = None,
    folder: str | os.PathLike[str] | None = None,
    **load: Any,
) -> dict[str, float]:
    """Each check's relative error, for a random model of a transformers config. Or it raises.

    `model_class` names the class in transformers, if that is no language model. `peer` says whether
    llama.cpp takes part, which by default it does if llama-cpp-python is installed. The files are
    kept if a `folder` is given. `load` are options of `Engine`.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as made:
            return check_family(config, model_class=model_class, peer=peer, folder=made, **load)
    if peer and not importlib.util.find_spec("llama_cpp"):
        library("llama_cpp")  # It says what to install.
    checks = _Checks(config, Path(folder), model_class, load)
    errors = {}
    for name, found, expected in checks.all():
        errors[name] = checks.within(name, float(_errors(found, expected).max()), TOLERANCE)
    errors["quantized"] = checks.quantized()
    if importlib.util.find_spec("llama_cpp") if peer is None else peer:
        first, path = checks.samples[0], checks.path
        rows = peer_rows(path, first.tokens, context=checks.context, embeddings=checks.encoder)
        if not (error := float(_errors(rows, first.rows).max())) < TOLERANCE:
            raise Mismatch(
                f"llama.cpp is {error:.1%} off on the file that we wrote, although we are right. "
                "So the converter and the graph share a mistake, or llama.cpp lacks a feature."
            )
        errors["llama.cpp"] = error
    return errors


class _Checks:
    def __init__(self, config: Any, folder: Path, kind: str | None, load: dict[str, Any]) -> None:
        model = save_random_model(config, folder / "checkpoint", kind)
        windows = (
            getattr(config, name, None) or 0 for name in ("sliding_window", "local_attention")
        )
        length = max(_LENGTH, *(window + SOURCE for window in windows))
        self.samples = [sample(model, length - 7 * seed, seed=seed) for seed in range(2)]
        self._generated = [generated_rows(model, one) for one in self.samples]
        self.encoder, self.context = not model.can_generate(), max(_CONTEXT, 2 * length)
        self._two_parts, self._folder = config.is_encoder_decoder, folder
        defaults: dict[str, Any] = {"n_ctx": self.context, "n_threads": 1, "n_gpu_layers": 0}
        self._load = defaults | load
        self.path = folder / "model.gguf"
        convert_checkpoint(folder / "checkpoint", self.path, quant="F32")

    def all(self) -> Iterator[tuple[str, Floats, Floats]]:
        """Each check's name, with what it found and what it should."""
        first = self.samples[0]
        yield "prompt", self._whole(self.path), first.rows
        yield "ggml's kernels", self._whole(self.path, kernels=False, flash_attn=False), first.rows
        if self.encoder:
            with self._open(self.path) as engine:
                texts = [one.tokens for one in self.samples]
                both = engine.embed(texts, pooling="none", normalize=False)
                rows = np.concatenate([one.rows for one in self.samples])
                yield "two at once", np.concatenate(both), rows
                if first.scores is not None:
                    yield "scores", engine.embed(texts[:1], pooling="rank"), first.scores
            return
        for name, samples in ("token by token", self.samples[:1]), ("two at once", self.samples):
            small = {} if self._two_parts else {"n_ubatch": _SMALL_BATCH}
            with self._open(self.path, **small) as engine:
                found, _ = _step(engine, samples, SOURCE)
            pairs = zip(samples, self._generated, strict=False)
            expected = [rows[SOURCE - 1 - len(one.tokens) :] for one, rows in pairs]
            yield name, found, np.concatenate(expected)
        if not self._two_parts:
            saved = len(first.tokens) - 10
            with self._open(self.path) as engine:
                engine.save_state(first.tokens[:saved]).save(self._folder / "state")
            with self._open(self.path) as engine:
                engine.load_state(self._folder / "state")
                found, reused = _step(engine, [first], saved + 2)
            if reused < saved - 1:
                raise Mismatch(f"Only {reused} tokens of a saved state of {saved} were used.")
            yield "saved state", found, self._generated[0][saved + 1 :]

    def quantized(self) -> float:
        """Products round their inputs to 8 bits, which costs about as much as in the weights.

        How much that is depends on the model, so twice the weights' cost is allowed.
        """
        small, plain = self._folder / "q8_0.gguf", self._folder / "dequantized.gguf"
        convert_checkpoint(self._folder / "checkpoint", small, quant="Q8_0")
        _dequantize(small, plain)
        rows = self._whole(plain)
        cost = float(np.median(_errors(rows, self.samples[0].rows)))
        self.within("dequantized", cost, _MAX_WEIGHT_ERROR)
        return self.within(
            "quantized", float(np.median(_errors(self._whole(small), rows))), 2 * cost
        )

    def within(self, name: str, error: float, tolerance: float) -> float:
        if error < tolerance:
            return error
        raise Mismatch(
            f"The check {name!r} is {error:.1%} off, beyond {tolerance:.1%}. {self._where()}"
        )

    def _where(self) -> str:
        if self._two_parts:
            return "The layers of an encoder-decoder are not compared."
        first = self.samples[0]
        with self._open(self.path) as engine:
            names = [f"blk.{layer}" for layer in range(len(first.layers))]
            if not set(names) <= set(engine.intermediate_names):
                return "The layers are not compared: they are not the modules of a list `blk`."
            found = engine.intermediates(first.tokens, names)
        errors = [
            _errors(found[name], rows).max() for name, rows in zip(names, first.layers, strict=True)
        ]
        # A layer's own mistake is diluted by all that it passes on unchanged.
        for name, error in zip(names, errors, strict=True):
            if not error < TOLERANCE / 2:
                return f"The first layer that differs is {name}, by {error:.1%}."
        return "On a whole prompt in F32, every layer agrees."

    def _whole(self, path: Path, **options: Any) -> Floats:
        with self._open(path, **options) as engine:
            if self._two_parts:
                return _step(engine, self.samples[:1], SOURCE)[0]
            name = "embeddings" if self.encoder else "logits"
            return engine.intermediates(self.samples[0].tokens, name)[name]

    def _open(self, path: Path, **options: Any) -> Engine:
        return Engine(path, **self._load | options)


def _step(engine: Engine, samples: Sequence[Sample], given: int) -> tuple[Floats, int]:
    """The logits from the last given token on, and how many tokens came from the cache."""
    rows: dict[tuple[int, ...], list[Floats]] = {tuple(one.tokens[:given]): [] for one in samples}
    due = {tuple(one.tokens[:given]): one.tokens[given:] for one in samples}

    def force(history: Sequence[int], logits: Floats) -> Floats:
        prompt = tuple(history[:given])
        rows[prompt].append(logits.copy())
        logits[[*due[prompt], 3][len(rows[prompt]) - 1]] = 1e9
        return logits

    def done(history: Sequence[int], _: Floats) -> bool:
        return len(rows[prompt := tuple(history[:given])]) > len(due[prompt])

    answers = engine.generate(
        [list(prompt) for prompt in rows],
        temperature=0,
        logits_processor=force,
        stopping_criteria=done,
    )
    return np.concatenate(list(rows.values())), answers[0].usage.cached_tokens


def _errors(found: Floats, expected: Floats) -> Floats:
    if found.shape != expected.shape:
        raise Mismatch(f"A result has the shape {found.shape}, not {expected.shape}.")
    errors: Floats = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    return errors


def _dequantize(source: Path, output: Path) -> None:
    """With the gguf package alone."""
    gguf = library("gguf")
    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    writer = gguf.GGUFWriter(output, fields.pop("general.architecture").contents())
    for name, field in fields.items():
        writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
