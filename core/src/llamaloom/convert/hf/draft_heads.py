"""What draft heads add to a conversion: a model's MTP layer, and a head's own vocabulary."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ... import nn
from ...errors import ConversionError, UnsupportedError, warn
from ...ggml.types import TYPES_BY_NAME
from ...nn.draft import MTP_NAMES
from ..gguf.tensors import TensorSource
from .family import Family
from .mapping import Match, match_tensors
from .safetensors import StoredTensor


def with_mtp(
    family: Family, plain: dict[str, Match], stored: Mapping[str, StoredTensor], folder: Path
) -> tuple[Family, dict[str, Match]]:
    """The family and its `plain` matches, with an MTP layer if the checkpoint holds one."""
    model = family.model
    used = {tensor.name for match in plain.values() for tensor in match.tensors}
    if not (isinstance(model, nn.Decoder) and model.runs_mtp) or not any(
        "mtp" in name or "nextn" in name or "eh_proj" in name for name in stored.keys() - used
    ):
        return family, plain
    try:
        whole = type(model)(model.config_type.from_hf_with_mtp(family.hf_config))
        first = whole.config.layers - 1
        if all(model.usual_hf_name(name) or not whole.usual_hf_name(name) for name in stored):
            return family, plain  # The family's files do not hold these tensors.
        vars(whole)[f"blk.{first}"] = whole.mtp(whole.config.at(first))
        vars(whole)["hf_names"] = {**MTP_NAMES, **whole.hf_names}
        extended = replace(family, model=whole)
        return extended, match_tensors(extended, stored, folder)
    except (ConversionError, UnsupportedError, ValueError, LookupError) as error:
        warn(f"The MTP layer is left out. {error}")
        return family, plain


def vocabulary_sources(stored: Mapping[str, StoredTensor]) -> list[TensorSource]:
    """`d2t`, if there is one. A checkpoint has each token's distance from its logit's index."""
    if (tensor := stored.get("d2t")) is None:
        return []
    origin = f"d2t in {tensor.path}"
    if tensor.dtype not in ("I32", "I64") or len(tensor.shape) != 1:
        raise ConversionError(f"{origin} is not a list of integers. Download it again.")
    kind, [count] = "<i4" if tensor.dtype == "I32" else "<i8", tensor.shape
    tokens = np.fromfile(tensor.path, kind, count, offset=tensor.offset) + np.arange(count)
    data = tokens.astype("<i8").view(np.uint8)
    source = TensorSource.whole("d2t", (count,), TYPES_BY_NAME["I64"], tokens.copy, origin=origin)
    return [replace(source, fixed=True, read=lambda start, size: data[start : start + size])]
