"""Pairs each weight that an architecture declares with a tensor of the checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import ConversionError, PluginError
from .family import Family
from .safetensors import FLOAT_TYPES, StoredTensor

# Older versions of transformers saved these, although they follow from the config.
_BUFFERS = re.compile(
    r".*\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|masked_bias|position_ids)"
)
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_MAX_LISTED = 12


def match_tensors(
    family: Family, stored: Mapping[str, StoredTensor], folder: Path
) -> dict[str, StoredTensor]:
    """The checkpoint's tensors by their names in GGUF, in the order of the declarations."""
    model = family.model
    stored = {usual: t for name, t in stored.items() if (usual := model.usual_hf_name(name))}
    model.drop_absent(lambda name: _hf_name(name, model.hf_names) in stored)
    weights = dict(model.weights())
    sources = {weight: _hf_name(name, model.hf_names) for name, weight in weights.items()}
    unused = dict(stored)
    tie = family.hf_config.get("tie_word_embeddings")
    for weight in weights.values():
        if weight.tied_to is None:
            continue
        own, shared = sources[weight], sources.get(weight.tied_to)
        # Whether a family ties by default is written in transformers' code, not in the config.
        if tie or (tie is None and own not in stored):
            del sources[weight]
            if own in stored and shared not in stored:  # Either name may be the one saved.
                sources[weight.tied_to] = own
            elif own is not None and own in stored:
                del unused[own]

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
        if source is None or source not in stored:
            missing += [] if weight.optional else [str(source)]
            continue
        tensor = matched[name] = stored[source]
        unused.pop(source, None)
        if _squeezed(tensor.shape) != _squeezed(weight.shape):
            unfit.append(f"{source} has the shape {tensor.shape}, not {weight.shape}")
        elif tensor.dtype not in FLOAT_TYPES:
            unfit.append(f"{source} is {tensor.dtype}, not one of {', '.join(FLOAT_TYPES)}")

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


def _hf_name(name: str, hf_names: Mapping[str, str]) -> str | None:
    if own := hf_names.get(_NUMBER.sub("{}", name)):
        return own.format(*_NUMBER.findall(name))
    module, _, attribute = name.rpartition(".")
    pattern = hf_names.get(_NUMBER.sub("{}", module))
    return pattern and f"{pattern.format(*_NUMBER.findall(module))}.{attribute}"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _list(kind: str, items: list[str]) -> str:
    more = f"; and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return f"{len(items)} {kind}: {'; '.join(items[:_MAX_LISTED])}{more}."
