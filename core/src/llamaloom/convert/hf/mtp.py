"""Converts a checkpoint's first multi-token prediction (MTP) layer with it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ... import nn
from ...errors import ConversionError, warn
from ...nn.draft import MTP_NAMES
from .family import Family
from .mapping import Match, match_tensors
from .safetensors import StoredTensor


def match_with_mtp(
    family: Family, stored: Mapping[str, StoredTensor], folder: Path
) -> tuple[Family, dict[str, Match]]:
    """As `match_tensors`, and the family with an MTP layer if the checkpoint holds one."""
    plain, model = match_tensors(family, stored, folder), family.model
    used = {tensor.name for match in plain.values() for tensor in match.tensors}
    if not (isinstance(model, nn.Decoder) and model.runs_mtp) or not any(
        "mtp" in name or "nextn" in name or "eh_proj" in name for name in stored.keys() - used
    ):
        return family, plain
    whole = type(model)(model.config_type.from_hf_with_mtp(family.hf_config))
    first = whole.config.layers - 1
    vars(whole)[f"blk.{first}"] = whole.mtp(whole.config.at(first))
    vars(whole)["hf_names"] = {**MTP_NAMES, **whole.hf_names}
    try:
        extended = replace(family, model=whole)
        return extended, match_tensors(extended, stored, folder)
    except ConversionError as error:
        warn(f"The MTP layer is left out. {error}")
        return family, plain
