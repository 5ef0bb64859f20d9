"""A folder of safetensors to one GGUF file."""

import functools
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .. import nn
from ..errors import InputError, ModelNotFoundError, PluginError
from ..ggml.types import F32, TYPES_BY_NAME
from ..plugins import Plugins, installed_plugins
from .family import Family, read_family
from .files import interpreting, is_settings_file, weight_files
from .mapping import Match, match_tensors
from .mxfp4 import join_mxfp4
from .pooling import dense_modules
from .quants import Quant, choose_types, find_quant
from .safetensors import StoredTensor, list_tensors
from .tokenizer import tokenizer_metadata
from .writer import OutputTensor, write_gguf


def convert_checkpoint(
    folder: Path,
    output: Path,
    *,
    quant: str = "Q8_0",
    name: str | None = None,
    plugins: Plugins | None = None,
    progress: bool = False,
) -> None:
    """Write the checkpoint in `folder` to `output`, which is untouched if anything fails.

    `name` is what the file calls the model, by default the folder's name.
    """
    folder, output, target = Path(folder), Path(output), find_quant(quant)
    with interpreting(folder):
        if not folder.is_dir():
            raise ModelNotFoundError(
                f"{folder} is not a folder. Pass the one that holds config.json and the weights."
            )
        available = {path.name for path in folder.iterdir() if path.is_file()}
    family = read_family(folder, plugins or installed_plugins(), name=name)
    weights = weight_files(folder, available, source=str(folder))
    inputs = {
        (folder / file).resolve() for file in (*weights, *filter(is_settings_file, available))
    }
    if output.resolve() in inputs:
        raise InputError(f"{output} is one of the checkpoint's own files. Choose another output.")

    stored = match_tensors(family, _stored(folder, weights), folder)
    config = family.model.config
    metadata = {
        gguf.Keys.General.NAME: (name or folder.resolve().name).encode(errors="replace").decode(),
        gguf.Keys.General.FILE_TYPE: int(target.file_type),
        gguf.Keys.General.QUANTIZATION_VERSION: gguf.GGML_QUANT_VERSION,
        **{
            key if key.startswith("tokenizer.") else f"{family.architecture}.{key}": value
            for key, value in config.to_gguf().items()
        },
        **tokenizer_metadata(folder, family.hf_config, config.vocab_size),
    }
    with interpreting(folder):
        metadata |= family.model.prepare_conversion(metadata)
    tensors = _output_tensors(family, stored, target)
    write_gguf(output, family.architecture, metadata, tensors, progress=progress)


def check_checkpoint(folder: Path, *, plugins: Plugins | None = None) -> None:
    """Raise what converting would for the config and the tokenizer. The weights may be absent."""
    family = read_family(folder, plugins or installed_plugins())
    tokenizer_metadata(folder, family.hf_config, family.model.config.vocab_size)


def _stored(folder: Path, files: list[str]) -> dict[str, StoredTensor]:
    """With sentence-transformers' Dense modules, as `dense_2.linear.weight` and so on."""
    tensors = join_mxfp4(list_tensors([folder / file for file in files]))
    for number, module in dense_modules(folder).items():
        own = list_tensors([module / "model.safetensors"])
        tensors |= {f"dense_{number}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _output_tensors(family: Family, stored: dict[str, Match], quant: Quant) -> list[OutputTensor]:
    shapes = {name: values.shape for name, values in family.derived.items()}
    weights = dict(family.model.weights())
    shapes |= {name: weights[name].shape for name in stored}
    types = choose_types(quant, shapes) | {name: F32 for name in stored if weights[name].exact}
    if quant.name != "F32":  # A model that was trained in this type loses nothing by it.
        types |= {
            n: TYPES_BY_NAME["MXFP4"] for n, m in stored.items() if m.tensors[0].dtype == "MXFP4"
        }
    tensors = [
        OutputTensor(name, values.shape, types[name], values.copy, f"{name} from config.json")
        for name, values in family.derived.items()
    ]
    for name, match in stored.items():
        load = functools.partial(_load, family.model, name, match, shapes[name])
        origin = f"{match.tensors[0].name} in {match.tensors[0].path}"
        tensors.append(OutputTensor(name, shapes[name], types[name], load, origin))
    return tensors


def _load(model: nn.Model, name: str, match: Match, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = model.from_hf(name, match.read(shape, model.config))
    if values.shape != shape:
        raise PluginError(
            f"{type(model).__module__} turns {name} from the declared shape {shape} into "
            f"{values.shape}. This is a mistake in the architecture's plugin."
        )
    return values
