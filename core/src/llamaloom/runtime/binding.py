"""Builds the architecture that a file names, and checks the file against its declarations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from .. import nn
from ..config.validation import describe
from ..errors import LlamaloomError, ModelFileError, PluginError, UnsupportedError
from ..modelfile import ModelFile
from ..plugins import TUTORIAL, Plugins

_MOST_PROBLEMS_SHOWN = 20


def architecture_name(file: ModelFile) -> str:
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str):
        raise ModelFileError(
            f"{file.path} has no general.architecture, so it is not a model. Pass a model's file."
        )
    return name


def bind_model(file: ModelFile, plugins: Plugins, overrides: Mapping[str, Any]) -> nn.Model:
    """The model, with each of its weights named after a tensor of the file that fits it."""
    name = architecture_name(file)
    try:
        family = plugins.architectures.load(name)
    except PluginError as error:
        hint = "" if name in plugins.architectures.offers else f" {TUTORIAL}"
        raise PluginError(f"{file.path} cannot be run. {error}{hint}") from error
    if not file.tensors:
        raise ModelFileError(
            f"{file.path} holds no weights. Pass the whole model, or load this with vocab_only."
        )
    try:
        model = family(_read_config(family.config_type, file, name, overrides))
    except LlamaloomError:
        raise
    except Exception as error:
        raise plugins.architectures.broken(name, error) from error
    model.bind(file.tensors)
    _check_tensors(model, file, name)
    return model


def _read_config(
    config_type: type[nn.Config], file: ModelFile, name: str, overrides: Mapping[str, Any]
) -> nn.Config:
    prefix = name + "."
    known = {field.alias for field in config_type.model_fields.values()}
    if unknown := sorted(overrides.keys() - known):
        raise UnsupportedError(
            f"The architecture {name} has no {', '.join(unknown)}. Leave those options unset."
        )
    keys = {
        key.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in file.metadata.items()
        if key.startswith(prefix) or (key.startswith("tokenizer.") and key in known)
    }
    # The embedding has a row for each token, whatever the vocab_size key says.
    if isinstance(tokens := file.metadata.get("tokenizer.ggml.tokens"), list):
        keys["vocab_size"] = len(tokens)
    try:
        return config_type.model_validate(keys | dict(overrides))
    except ValidationError as error:
        raise ModelFileError(
            f"{file.path} has settings that cannot be run: {describe(error, prefix=prefix)}. "
            "Check any RoPE options, correct a key with --override-kv, or use another file."
        ) from None


def _check_tensors(model: nn.Model, file: ModelFile, name: str) -> None:
    problems = []
    used = set()
    for _, weight in model.weights():
        tensor = file.tensors.get(weight.name)
        if weight.name in used:
            continue
        used.add(weight.name)
        if tensor is None:
            problems.append(f"{weight.name} is missing")
        elif _padded(tensor.shape) != _padded(weight.shape):
            problems.append(f"{weight.name} has the shape {tensor.shape}, not {weight.shape}")
        elif not tensor.type.holds_weights:
            problems.append(
                f"{weight.name} has the type {tensor.type.name}, which is not for weights"
            )
    # A tensor that the forward pass ignored would make the answers quietly wrong.
    unused = (name for name in file.tensors if not (name in used or name.startswith(model.spare)))
    problems += [f"{name} is not part of it" for name in unused]
    if problems:
        shown = problems[:_MOST_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise ModelFileError(
            f"{file.path} does not fit the architecture {name}:\n  "
            + "\n  ".join(shown)
            + "\nDownload or convert the model again, and check any metadata overrides."
        )


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape
