"""Converts a Hugging Face checkpoint, a folder of safetensors, to GGUF."""

import functools
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ... import nn
from ...errors import ModelNotFoundError, PluginError
from ...ggml.types import F32, TYPES_BY_NAME
from ...nn.config import NAMESPACES
from ...plugins import Plugins, installed_plugins
from ..gguf.tensors import TensorSource, Values
from ..gguf.writer import Destination, make_shards, write_gguf
from ..quantize.quant_plan import QuantPlan, apply_plan
from ..quantize.quant_types import QUANTS, Quant, find_quant
from ..tokenizer import tokenizer_metadata
from .draft_heads import vocabulary_sources, with_mtp
from .family import Family, read_family
from .files import interpreting, settings_files, weight_files
from .fp8 import join_fp8, whole_scales
from .generation_config import generation_metadata
from .int4 import join_int4
from .mapping import Match, match_tensors
from .model_card import card_metadata
from .mxfp4 import join_mxfp4
from .pooling import module_folders
from .safetensors import StoredTensor, list_tensors
from .sentence_transformers import embedding_metadata
from .tables import large_table, table_of_ids


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint that is ready to write: its GGUF metadata and tensor sources."""

    metadata: dict[str, Any]
    sources: list[TensorSource]
    files: list[Path]
    quant: Quant


def convert_checkpoint(
    folder: Path,
    output: Path,
    *,
    quant: str = "Q8_0",
    name: str | None = None,
    plugins: Plugins | None = None,
    mmproj: bool = False,
    mtp: bool = True,
    progress: bool = False,
) -> None:
    """Write the checkpoint in `folder` to `output`, which is untouched if anything fails."""
    model = read_checkpoint(
        Path(folder), find_quant(quant), name=name, plugins=plugins, mmproj=mmproj, mtp=mtp
    )
    to, keys = Destination(Path(output), model.files, progress=progress), model.metadata
    keys, tensors = apply_plan(
        QuantPlan(model.quant, plugins=plugins), model.sources, keys, to, stored=keys
    )
    write_gguf(to, make_shards(keys, tensors), label="Converting")


def read_checkpoint(
    folder: Path,
    quant: Quant | None,
    *,
    name: str | None = None,
    plugins: Plugins | None = None,
    weights: bool = True,
    mmproj: bool = False,
    mtp: bool = True,
    target: Path | None = None,
) -> Checkpoint:
    """Map a checkpoint without reading weights. The default `quant` is the best 16-bit type.

    `name` is what the file calls the model, by default the folder's name. With `mmproj`, it is
    the checkpoint's image encoder that is read, and not its language model. A draft head takes
    the tokenizer of its `target` checkpoint.
    """
    with interpreting(folder):
        if not folder.is_dir():
            raise ModelNotFoundError(
                f"{folder} is not a folder. Pass the one that holds config.json and the weights."
            )
        available = {path.name for path in folder.iterdir() if path.is_file()}
    plugins = plugins or installed_plugins()
    family = read_family(folder, plugins, name=name, encoder=mmproj, target=target)
    stored: dict[str, Match] = {}
    vocabulary, files = [], settings_files(available, plugins)
    tensor_keys: dict[str, Any] = {}
    if weights:
        shards = weight_files(folder, available, source=str(folder))
        stored = match_tensors(family, found := _stored(folder, shards, family), folder)
        if mtp:
            family, stored = with_mtp(family, stored, found, folder)
        vocabulary = vocabulary_sources(found)
        with interpreting(folder):
            tensor_keys = family.model.tensor_keys(lambda name: found[name].read())
    files += [file for file in available if file.endswith(".safetensors")]
    if not quant:
        types = Counter(match.tensors[0].dtype for match in stored.values())
        quant = QUANTS["F16" if 2 * (types["F16"] + types["F32"]) >= len(stored) else "BF16"]
    metadata = {
        "general.architecture": family.architecture,
        "general.type": "model",
        "general.name": (name or folder.resolve().name).encode(errors="replace").decode(),
        **card_metadata(folder),
        **_own_metadata(family, target or folder, plugins),
        **tensor_keys,
    }
    with interpreting(folder):
        metadata |= family.model.prepare_conversion(metadata)
    sources = _sources(family, stored, quant) + vocabulary if weights else []
    return Checkpoint(metadata, sources, [folder / file for file in files], quant)


def check_checkpoint(folder: Path, plugins: Plugins) -> None:
    """Raise what converting would for the config and the tokenizer. The weights may be absent."""
    _own_metadata(read_family(folder, plugins), folder, plugins)


def _own_metadata(family: Family, folder: Path, plugins: Plugins) -> dict[str, Any]:
    model, keys = family.model, family.model.config.to_gguf()
    if isinstance(model, nn.ImageEncoder):
        return {
            "general.architecture": "clip",
            "general.type": "mmproj",
            "clip.has_vision_encoder": True,
            "clip.projector_type": model.projector_type,
            **{f"clip.{'' if k.startswith('use_') else 'vision.'}{k}": v for k, v in keys.items()},
        }
    prefix, unprefixed = f"{family.architecture}.", ("tokenizer.", *NAMESPACES)
    keys = {k if k.startswith(unprefixed) else prefix + k: value for k, value in keys.items()}
    if isinstance(model, nn.DraftModel) and not any(folder.glob("tokenizer*")):
        return keys
    return {
        **keys,
        **tokenizer_metadata(folder, family.hf_config, model.config.vocab_size, plugins),
        **generation_metadata(folder, model.config.vocab_size),
        **embedding_metadata(folder, model.config),
    }


def _stored(folder: Path, files: list[str], family: Family) -> dict[str, StoredTensor]:
    """With sentence-transformers' Dense modules, as `dense_2.linear.weight` and so on."""
    tensors = join_mxfp4(list_tensors([folder / file for file in files]))
    quantization = family.hf_config.get("quantization_config") or {}
    tensors = join_int4(join_fp8(tensors, quantization), quantization)
    for number, module in module_folders(folder, "Dense").items():
        own = list_tensors([module / "model.safetensors"])
        tensors |= {f"dense_{number}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _sources(family: Family, stored: dict[str, Match], quant: Quant) -> list[TensorSource]:
    weights = dict(family.model.weights())
    sources = [
        TensorSource.whole(name, values.shape, F32, values.copy, origin=f"{name} from config.json")
        for name, values in family.derived.items()
    ]
    for name, match in stored.items():
        first, shape = match.tensors[0], weights[name].shape
        if weights[name].on_disk:
            sources.append(large_table(name, shape, match.tensors))
            continue
        if weights[name].integers:
            sources.append(table_of_ids(name, shape, first))
            continue
        # A model that was trained in this type loses nothing by it.
        packed = first.dtype == "MXFP4" and quant.name != "F32"
        load = functools.partial(_load, family.model, name, match, shape)
        kind, origin = TYPES_BY_NAME["MXFP4"] if packed else F32, f"{first.name} in {first.path}"
        fixed = packed or weights[name].exact
        source = TensorSource.whole(name, shape, kind, load, origin=origin, fixed=fixed)
        sources.append(replace(source, fp8_scales=whole_scales(match.tensors)))
    return sources


def _load(model: nn.Model, name: str, match: Match, shape: tuple[int, ...]) -> Values:
    values = model.from_hf(name, match.read(shape, model.config))
    if values.shape != shape:
        raise PluginError(
            f"{type(model).__module__} turns {name} from the declared shape {shape} into "
            f"{values.shape}. This is a mistake in the architecture's plugin."
        )
    return values
