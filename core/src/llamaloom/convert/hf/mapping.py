"""Pairs each weight that an architecture declares with tensors of the checkpoint."""

import itertools
import math
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ... import nn
from ...errors import ConversionError, PluginError, abridged
from .family import Family
from .safetensors import FLOAT_TYPES, INTEGER_TYPES, StoredTensor

# Older versions of transformers saved these, although they follow from the config.
_BUFFERS = re.compile(
    r".*\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|masked_bias|position_ids|att\w+\.bias)"
    r"|.*\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight"  # An MTP layer's copies.
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_EXPERT, _SHARD = "{expert}", "{shard}"
_MAX_LISTED = 12


@dataclass(frozen=True)
class Match:
    """The checkpoint's tensors for one weight: a single one, or one for each expert or shard."""

    tensors: list[StoredTensor]
    change: Callable[[nn.Values, Any], nn.Values] | None

    def read(self, shape: tuple[int, ...], config: nn.Config) -> nn.Values:
        first = self.tensors[0]
        if len(self.tensors) > 1:
            values = np.empty((len(self.tensors), *first.shape), np.float32)
            for index, tensor in enumerate(self.tensors):
                values[index] = tensor.read()
        else:
            values = first.read()
        try:
            changed = self.change(values, config) if self.change else values
        except (ValueError, IndexError):
            changed = values[:0]
        if _squeezed(changed.shape) != _squeezed(shape):
            raise ConversionError(
                f"{first.name} in {first.path} has the shape {first.shape}, which does not fit its "
                "config.json. Check that all the files are of one model."
            )
        return changed.reshape(shape)


def match_tensors(
    family: Family, stored: Mapping[str, StoredTensor], folder: Path
) -> dict[str, Match]:
    """By the weights' names in GGUF, in the order of the declarations."""
    model = family.model
    stored = {usual: t for name, t in stored.items() if (usual := model.usual_hf_name(name))}

    def source_of(name: str) -> _Source | None:
        options = possible_sources(name, model.hf_names)
        present = (one for one in options if one.names(1)[0] in stored)
        return next(present, options[0] if options else None)

    model.drop_absent(lambda name: bool((found := source_of(name)) and found.names(1)[0] in stored))
    weights = dict(model.weights())
    sources = {weight: source_of(name) for name, weight in weights.items()}
    unused = dict(stored)
    tie = family.hf_config.get("tie_word_embeddings")
    for weight in weights.values():
        if weight.tied_to is None:
            continue
        own, shared = sources[weight], sources.get(weight.tied_to)
        saved = own is not None and own.name in stored
        # Whether a family ties by default is written in transformers' code, not in the config.
        # transformers keeps an output that differs from the embedding, whatever the config says.
        both = [stored[one.name] for one in (own, shared) if one and one.name in stored]
        if len(both) == 2 and _differ(*both):
            continue
        if tie or (tie is None and not saved):
            del sources[weight]
            if saved and not (shared and shared.name in stored):  # Either may be the one saved.
                sources[weight.tied_to] = own
            elif own and saved:
                del unused[own.name]

    matched, missing, unfit = {}, [], []
    for name, weight in weights.items():
        if name in family.derived or weight not in sources:
            continue
        source = sources[weight]
        if source is None and not weight.optional:
            raise PluginError(
                f"The architecture {family.architecture!r} does not say in hf_names where a "
                f"checkpoint has {name}. This is a mistake in the architecture's plugin."
            )
        names = source.names(weight.shape[0], stored) if source else []
        if source is None or (absent := [one for one in names if one not in stored]):
            missing += [] if weight.optional else absent
            continue
        matched[name] = Match([stored[one] for one in names], source.change)
        shape = weight.shape[_EXPERT in source.name :]
        for one, tensor in zip(names, matched[name].tensors, strict=True):
            unused.pop(one, None)
            if weight.on_disk:  # Their rows are counted together.
                shape = *tensor.shape[:1], weight.shape[1]
            if not source.change and _squeezed(tensor.shape) != _squeezed(shape):
                unfit.append(f"{one} has the shape {tensor.shape}, not {shape}")
            elif tensor.dtype not in (types := _types_of(weight)):
                unfit.append(f"{one} is {tensor.dtype}, not one of {', '.join(types)}")
        if weight.on_disk:
            rows, due = sum(sum(one.shape[:1]) for one in matched[name].tensors), weight.shape[0]
            if rows != due and not 0 < rows < due == model.config.vocab_size:
                unfit.append(f"{source.name} has {rows} rows, not {due}")
    for name, values in model.hf_constants().items():
        if (kept := unused.pop(name, None)) and not (
            kept.dtype in INTEGER_TYPES and kept.integers().tolist() == values
        ):
            unfit.append(f"{kept.name} is not what follows from config.json")

    findings = {
        "missing": missing,
        "of the wrong shape or type": unfit,
        "not used": sorted(name for name in unused if not _BUFFERS.fullmatch(name)),
    }
    if report := " ".join(_list(kind, items) for kind, items in findings.items() if items):
        raise ConversionError(
            f"The tensors in {folder} do not fit the {family.architecture} model that its "
            f"config.json describes. {report} Check that all the files are of one model."
        )
    return matched


@dataclass(frozen=True)
class _Source:
    name: str
    change: Callable[[nn.Values, Any], nn.Values] | None

    def names(self, experts: int, stored: Container[str] = ()) -> list[str]:
        if _SHARD in self.name:
            first, others = self.name.replace(_SHARD, "0"), itertools.count(1)
            names = (self.name.replace(_SHARD, str(n)) for n in others)
            return [first, *itertools.takewhile(stored.__contains__, names)]
        count = experts if _EXPERT in self.name else 1
        return [self.name.replace(_EXPERT, str(n)) for n in range(count)]


def possible_sources(name: str, hf_names: nn.Names) -> list[_Source]:
    """The names that it may have."""
    path, suffix = name, ""
    if _NUMBER.sub("{}", name) not in hf_names:
        path, dot, attribute = name.rpartition(".")
        suffix = dot + attribute
    given: Any = hf_names.get(_NUMBER.sub("{}", path), ())
    options = [
        (one, None) if isinstance(one, str) else one
        for one in (given if type(given) is tuple else [given])
    ]
    return [
        _Source(
            pattern.format(*_NUMBER.findall(path), expert=_EXPERT, shard=_SHARD) + suffix, change
        )
        for pattern, change in options
    ]


def _types_of(weight: nn.Weight) -> tuple[str, ...]:
    if weight.integers:
        return tuple(INTEGER_TYPES)
    return FLOAT_TYPES if weight.on_disk else (*FLOAT_TYPES, "MXFP4")


def _differ(first: StoredTensor, second: StoredTensor) -> bool:
    """Judged by their starts."""
    count = min(math.prod(first.shape), 1 << 20)
    ours, theirs = (
        np.fromfile(one.path, np.uint8, count, offset=one.offset) for one in (first, second)
    )
    return first.dtype == second.dtype and not np.array_equal(ours, theirs)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _list(kind: str, items: list[str]) -> str:
    return f"{len(items)} {kind}: {abridged(items, _MAX_LISTED)}."
