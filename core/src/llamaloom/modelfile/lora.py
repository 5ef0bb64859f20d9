"""A LoRA adapter in llama.cpp's GGUF form.

    weight (out, in)            a (rank, in)           b (out, rank)           adds b @ a
    experts (n, out, in)        a (n, rank, in)        b (n, out, rank)        adds b @ a
    token_embd (vocab, width)   a (vocab, rank)        b (width, rank)         adds a @ b.T

The shapes are in numpy's order.
"""

import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..errors import ModelFileError, ModelNotFoundError, UnsupportedError, abridged
from ..ggml.types import dequantize
from .header import TensorInfo
from .model import ModelFile

EMBEDDING = "token_embd.weight"
TYPE_NAMES = ("F32", "F16", "BF16", "Q8_0")
_NORM = "_norm.weight"


class Pair(NamedTuple):
    """The A and B matrices of a LoRA adapter for one weight."""

    a: TensorInfo
    b: TensorInfo
    factor: float
    """What their product is multiplied by."""


class LoraFile(ModelFile):
    """An open LoRA adapter file, whose tensors are checked and paired."""

    pairs: dict[str, Pair]
    """By the name of the weight that each changes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if os.path.isdir(path) or os.fspath(path).endswith(".safetensors"):
            folder = path if os.path.isdir(path) else os.path.dirname(path) or "."
            raise ModelFileError(
                f"{path} is not a GGUF file. For a PEFT adapter, run `llamaloom convert {folder}`, "
                "and pass the file that it writes."
            )
        if not os.path.exists(path):
            raise ModelNotFoundError(f"The LoRA adapter {path} does not exist. Check the path.")
        super().__init__(path)
        try:
            self.pairs = self._pair_up(self._read_alpha())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "LoraFile":
        return self

    def check(self, architecture: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse an adapter that is not for the model with these weights."""
        findings = []
        if (own := str(self.metadata.get("general.architecture"))) != architecture:
            findings.append(f"Its architecture is {own!r:.60}, and the model's {architecture!r}.")
        if absent := [name for name in self.pairs if name not in shapes]:
            findings.append(f"The model lacks {len(absent)} of its tensors: {abridged(absent)}.")
        if unfit := [
            f"{name} is {changed} in the adapter and {tuple(shapes[name])} in the model"
            for name, pair in self.pairs.items()
            if name in shapes and not _same(changed := _changed_shape(name, pair), shapes[name])
        ]:
            findings.append(f"{len(unfit)} of its tensors are of another shape: {abridged(unfit)}.")
        if findings:
            raise ModelFileError(
                f"The LoRA adapter {self.path} does not fit this model. {' '.join(findings)} "
                "Use the base model that it was trained on."
            )

    def check_norms(self, base: ModelFile) -> None:
        """Refuse an adapter that changes a norm. Extracted ones often only repeat the base's."""

        def is_unchanged(name: str) -> bool:
            if name not in base.tensors:
                return False
            own, other = (
                dequantize(f.read(f.tensors[name]), f.tensors[name].type) for f in (self, base)
            )
            return np.array_equal(own, other)

        if changed := [n for n in self.tensors if n.endswith(_NORM) and not is_unchanged(n)]:
            raise UnsupportedError(
                f"The LoRA adapter {self.path} replaces norm weights, which is not supported: "
                f"{abridged(changed)}. Use the fine-tuned model that it was extracted from, or "
                "merge it with PEFT and convert the result."
            )

    def _read_alpha(self) -> float:
        keys = self.metadata
        if (kind := str(keys.get("general.type", "model"))) != "adapter":
            is_vector = str(keys.get("general.architecture")) == "controlvector"
            raise ModelFileError(
                f"{self.path} is a control vector, not a LoRA adapter. Use --control-vector."
                if is_vector
                else f"{self.path} is not a LoRA adapter: its general.type is {kind!r:.60}. "
                "Pass what `llamaloom convert` writes for a PEFT folder."
            )
        if (kind := str(keys.get("adapter.type"))) != "lora":
            raise UnsupportedError(
                f"{self.path} has the adapter.type {kind!r:.60}, and only 'lora' is supported."
            )
        if "adapter.alora.invocation_tokens" in keys:
            raise UnsupportedError(
                f"{self.path} is an activated LoRA (alora), which is not supported. "
                "Use a plain LoRA adapter."
            )
        alpha = keys.get("adapter.lora.alpha", 0.0)
        if type(alpha) not in (int, float) or not math.isfinite(alpha):
            raise self._damaged(f"adapter.lora.alpha is {alpha!r:.60}, not a finite number")
        return float(alpha)

    def _pair_up(self, alpha: float) -> dict[str, Pair]:
        halves = {name: t for name, t in self.tensors.items() if not name.endswith(_NORM)}
        if strays := [name for name in halves if not name.endswith((".lora_a", ".lora_b"))]:
            raise UnsupportedError(
                f"{self.path} has tensors that are neither lora_a nor lora_b: {abridged(strays)}. "
                "Use a plain LoRA adapter."
            )
        odd = [f"{n} is {t.type.name}" for n, t in halves.items() if t.type.name not in TYPE_NAMES]
        if odd:
            raise UnsupportedError(
                f"In {self.path}, {abridged(odd)}. Convert the adapter to one of "
                f"{', '.join(TYPE_NAMES)}."
            )
        pairs = {}
        for name in dict.fromkeys(half.rpartition(".")[0] for half in halves):
            a, b = halves.get(f"{name}.lora_a"), halves.get(f"{name}.lora_b")
            if a is None or b is None:
                raise self._damaged(f"{name}.lora_{'b' if a else 'a'} is missing")
            if not _can_multiply(name, a.shape, b.shape):
                raise self._damaged(
                    f"{a.name} is {a.shape} and {b.name} is {b.shape}, which are not of one rank"
                )
            pairs[name] = Pair(a, b, alpha / b.shape[-1] if alpha else 1.0)
        if not pairs:
            raise self._damaged("it has no lora_a and lora_b tensors")
        return pairs

    def _damaged(self, cause: str) -> ModelFileError:
        return ModelFileError(f"{self.path} is damaged: {cause}. Download or convert it again.")


def is_flipped(name: str) -> bool:
    """Whether this weight's pair has the embedding's layout."""
    return name.endswith(EMBEDDING)


def _can_multiply(name: str, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    if min(len(a), len(b)) < 2 or a[:-2] != b[:-2] or 0 in a + b:
        return False
    return a[-1 if is_flipped(name) else -2] == b[-1]


def _changed_shape(name: str, pair: Pair) -> tuple[int, ...]:
    a, b = pair.a.shape, pair.b.shape
    return (*a[:-1], b[-2]) if is_flipped(name) else (*b[:-1], a[-1])


def _same(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    """A file may store a matrix of one row as a vector."""
    return (1,) * len(second) + first == (1,) * len(first) + tuple(second)
