"""Compares a family's graph and converter with transformers and with llama.cpp."""

import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..api.engine import Engine
from ..errors import InputError, LlamaloomError
from .libraries import library
from .peer import peer_rows
from .reference import SOURCE, Floats, Sample, row_errors
from .subjects import PLAIN, Subject, from_config, from_file

TOLERANCE = 0.01
_MAX_WEIGHT_ERROR = 0.25  # Of the median row. Right 8-bit weights cause 1% to 13% in these models.
_SMALL_BATCH = 16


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

    For a family that transformers lacks, `config` is the path of a GGUF file, and llama.cpp is the
    reference. `model_class` names the class in transformers, if that is no language model. `peer`
    says whether llama.cpp takes part, which by default it does if llama-cpp-python is installed.
    The files are kept if a `folder` is given. `load` are options of `Engine`.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as made:
            return check_family(config, model_class=model_class, peer=peer, folder=made, **load)
    is_file, installed = (
        isinstance(config, str | os.PathLike),
        importlib.util.find_spec("llama_cpp"),
    )
    if peer is None:
        peer = is_file or bool(installed)
    if peer and not installed:
        library("llama_cpp")  # It says what to install.
    if is_file and model_class:
        raise InputError("A GGUF file has no class in transformers. Leave the model class out.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    if is_file:
        subject = from_file(Path(config), load, peer=peer)
    else:
        subject = from_config(config, Path(folder), model_class, load)
    checks, errors = _Checks(subject, Path(folder)), {}
    for name, found, expected in checks.all():
        errors[name] = checks.within(name, float(_errors(found, expected).max()), TOLERANCE)
    errors["quantized"] = checks.quantized()
    if peer:
        errors["llama.cpp"] = errors["prompt"] if is_file else _peer_error(subject)
    return errors


def _peer_error(subject: Subject) -> float:
    first, context = subject.samples[0], subject.load["n_ctx"]
    rows = peer_rows(subject.path, first.tokens, context=context, embeddings=subject.encoder)
    if not (error := float(_errors(rows, first.rows).max())) < TOLERANCE:
        raise Mismatch(
            f"llama.cpp is {error:.1%} off on the file that we wrote, although we are right. "
            "So the converter and the graph share a mistake, or llama.cpp lacks a feature."
        )
    return error


class _Checks:
    def __init__(self, subject: Subject, folder: Path) -> None:
        self._subject, self._folder = subject, folder

    def all(self) -> Iterator[tuple[str, Floats, Floats]]:
        """Each check's name, with what it found and what it should."""
        subject, first = self._subject, self._subject.samples[0]
        yield "prompt", self._whole(), first.rows
        yield "ggml's kernels", self._whole(**PLAIN), first.rows
        if subject.encoder:
            with subject.open() as engine:
                texts = [one.tokens for one in subject.samples]
                both = engine.embed(texts, pooling="none", normalize=False)
                rows = np.concatenate([one.rows for one in subject.samples])
                yield "two at once", np.concatenate(both), rows
                if first.scores is not None:
                    yield "scores", engine.embed(texts[:1], pooling="rank"), first.scores
            return
        for name, samples in (
            ("token by token", subject.samples[:1]),
            ("two at once", subject.samples),
        ):
            small = {} if subject.two_parts else {"n_ubatch": _SMALL_BATCH}
            with subject.open(None, **small) as engine:
                found, _ = _step(engine, samples, SOURCE)
            pairs = zip(samples, subject.generated, strict=False)
            expected = [rows[SOURCE - 1 - len(one.tokens) :] for one, rows in pairs]
            yield name, found, np.concatenate(expected)
        if not subject.two_parts:
            saved = len(first.tokens) - 10
            with subject.open() as engine:
                engine.save_state(first.tokens[:saved]).save(self._folder / "state")
            with subject.open() as engine:
                engine.load_state(self._folder / "state")
                found, reused = _step(engine, [first], saved + 2)
            if reused < saved - 1:
                raise Mismatch(f"Only {reused} tokens of a saved state of {saved} were used.")
            yield "saved state", found, subject.generated[0][saved + 1 :]

    def quantized(self) -> float:
        """Products round their inputs to 8 bits, which costs about as much as in the weights.

        How much that is depends on the model, so twice the weights' cost is allowed.
        """
        small, plain = self._folder / "q8_0.gguf", self._folder / "dequantized.gguf"
        self._subject.write_q8_0(small)
        _dequantize(small, plain)
        rows = self._whole(plain)
        cost = float(np.median(_errors(rows, self._subject.samples[0].rows)))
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
        subject, first = self._subject, self._subject.samples[0]
        if subject.two_parts or not first.layers:
            return "The layers of an encoder-decoder or of a GGUF file are not compared."
        with subject.open() as engine:
            names = [f"blk.{layer}" for layer in range(len(first.layers))]
            if not set(names) <= set(engine.intermediate_names):
                return "The layers are not compared: they are not the modules of a list `blk`."
            found = engine.intermediates(first.tokens, names)
        pairs = list(zip([found[name] for name in names], first.layers, strict=True))
        if any(ours.size != rows.size for ours, rows in pairs):
            return "The layers are not compared: transformers gives their results another shape."
        errors = [_errors(ours.reshape(rows.shape), rows).max() for ours, rows in pairs]
        # A layer's own mistake is diluted by all that it passes on unchanged.
        for name, error in zip(names, errors, strict=True):
            if not error < TOLERANCE / 2:
                return f"The first layer that differs is {name}, by {error:.1%}."
        return "On a whole prompt in F32, every layer agrees."

    def _whole(self, path: Path | None = None, **options: Any) -> Floats:
        subject = self._subject
        with subject.open(path, **options) as engine:
            if subject.two_parts:
                return _step(engine, subject.samples[:1], SOURCE)[0]
            return subject.rows(engine, subject.samples[0].tokens)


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
    return row_errors(found, expected)


def _dequantize(source: Path, output: Path) -> None:
    """With the gguf package alone."""
    gguf = library("gguf")
    reader = gguf.GGUFReader(source)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    writer = gguf.GGUFWriter(output, fields.pop("general.architecture").contents())
    for name, field in fields.items():
        writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        writer.add_tensor(tensor.name, data if kind.name == "I32" else gguf.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
