"""Builds the architecture that a file names, and checks the file against its declarations."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from pydantic import ValidationError

from ... import nn
from ...config.validation import describe
from ...errors import LlamaloomError, ModelFileError, PluginError, UnsupportedError
from ...ggml.types import I32
from ...modelfile import ModelFile
from ...nn.config import NAMESPACES
from ...nn.tensor import ForwardError
from ...plugins import Plugins, unknown_family
from .activation_precision import bind_activation_precision
from .metadata_keys import declared_keys, ignored_keys, refusal
from .weight_scales import bind_scales, read_scalars

_MAX_PROBLEMS_SHOWN = 20
_LONGEST_SETTING = 1 << 16
_ENCODERS = "clip"
"""The architecture of every mmproj file."""
_Model = TypeVar("_Model", bound=nn.Model)


def architecture_name(file: ModelFile) -> str:
    name = file.metadata.get("general.architecture")
    if file.metadata.get("general.type") == "adapter":
        raise ModelFileError(
            f"{file.path} is an adapter. Pass its base model, and this with --lora."
        )
    if not isinstance(name, str):
        raise ModelFileError(
            f"{file.path} has no general.architecture, so it is not a model. Pass a model's file."
        )
    return name


def bind_model(file: ModelFile, plugins: Plugins, overrides: Mapping[str, Any]) -> nn.Model:
    """Build the file's architecture, and bind each weight to a tensor of the right shape."""
    name = architecture_name(file)
    if name == _ENCODERS:
        raise ModelFileError(
            f"{file.path} is a vision encoder, not a language model. Pass it with --mmproj, "
            "beside the model that it belongs to."
        )
    family = _family(file, plugins, name)
    if issubclass(family, nn.DraftModel):
        raise ModelFileError(
            f"{file.path} is a draft head, not a whole model. Pass it with -md, beside the model "
            "that it belongs to."
        )
    if not file.tensors:
        raise ModelFileError(
            f"{file.path} holds no weights. Pass the whole model, or load this with vocab_only."
        )
    keys = _keys(family.config_type, file, name, overrides)
    keys |= family.config_type.shape_settings({n: t.shape for n, t in file.tensors.items()})
    return _bind(family, keys, file, name, [f"{name}."], overrides)


def bind_draft_model(file: ModelFile, plugins: Plugins, target: nn.Decoder) -> nn.DraftModel:
    """Build a draft head's architecture, check it against its file, and attach it."""
    family = cast(type[nn.DraftModel], _family(file, plugins, name := architecture_name(file)))
    keys = _keys(family.config_type, file, name, {})
    keys |= family.config_type.shape_settings({n: t.shape for n, t in file.tensors.items()})
    head = _bind(family, keys, file, name, [f"{name}."], {})
    head.attach(target)
    return head


def read_config(
    config_type: type[nn.Config], file: ModelFile, overrides: Mapping[str, Any]
) -> nn.Config:
    keys = _keys(config_type, file, name := architecture_name(file), overrides)
    keys |= config_type.shape_settings({n: t.shape for n, t in file.tensors.items()})
    return _validate(config_type, {**keys, **overrides}, file, f"{name}.")


def bind_encoder(file: ModelFile, plugins: Plugins) -> nn.ImageEncoder:
    """Build an mmproj file's vision encoder, and bind its weights."""
    metadata = file.metadata
    if architecture_name(file) != _ENCODERS or metadata.get("clip.has_vision_encoder") is not True:
        raise ModelFileError(
            f"{file.path} holds no vision encoder. Pass the model's mmproj file, which "
            "`llamaloom convert --mmproj` writes."
        )
    # The oldest files name no type, because there was only one.
    kind = metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type", "mlp"))
    name = f"{_ENCODERS}-{kind!s:.80}".replace("_", "-")
    family = _family(file, plugins, name)
    if not issubclass(family, nn.ImageEncoder):
        raise plugins.architectures.broken(name, TypeError("it is not an ImageEncoder"))
    keys = {k: v for k, v in _under("clip.", file).items() if not k.startswith("vision.")}
    keys |= _under("clip.vision.", file)
    shown = family.config_type.shape_settings({n: t.shape for n, t in file.tensors.items()})
    return _bind(family, keys, file, name, ["clip.vision.", "clip."], shown)


@contextlib.contextmanager
def blaming(file: ModelFile) -> Iterator[None]:
    """Report a failed forward pass as the file's fault: valid settings may not fit together."""
    try:
        yield
    except ForwardError as error:
        raise _misfit(file, str(error)) from error


def _misfit(file: ModelFile, cause: str) -> ModelFileError:
    return ModelFileError(
        f"{file.path} has settings that do not fit together. {cause} Check any metadata overrides, "
        "or use another file. If this one is sound, the mistake is in its architecture's plugin."
    )


def _family(file: ModelFile, plugins: Plugins, name: str) -> type[nn.Model]:
    catalog = plugins.architectures
    if catalog.offers and name not in catalog.offers:
        problem = (
            f"{file.path} cannot be run. No installed plugin provides the architecture {name!r}."
        )
        raise PluginError(
            unknown_family(problem + catalog.suspects, name, catalog.offers, "plugins")
        )
    try:
        return catalog.load(name)
    except PluginError as error:
        raise PluginError(f"{file.path} cannot be run. {error}") from error


def _bind(
    family: type[_Model],
    keys: dict[str, Any],
    file: ModelFile,
    name: str,
    prefixes: Sequence[str],
    overrides: Mapping[str, Any],
) -> _Model:
    """`keys` are the file's without their `prefixes`, and `overrides` replace some of them."""
    try:
        model = family(_validate(family.config_type, {**keys, **overrides}, file, prefixes[0]))
    except LlamaloomError:
        raise
    except Exception as error:
        raise _misfit(file, f"The architecture {name} raised {error!r:.200}.") from error
    model.bind(file.tensors)
    spare = bind_scales(model, file.tensors)
    bind_activation_precision(model, file)
    # A key that is not applied is the likely cause of any tensors that do not fit.
    if ignored := ignored_keys(model, keys, overrides):
        _check_ignored(model, file, name, {key: keys[key] for key in ignored}, prefixes)
    _check_tensors(model, file, name, spare)
    read_scalars(model, file)
    return model


def _check_ignored(
    model: nn.Model, file: ModelFile, name: str, ignored: Mapping[str, Any], prefixes: Sequence[str]
) -> None:
    """Refuse the file, unless these keys are the family's own or only the user's overrides."""
    stored, declared = file.encoded_metadata(), declared_keys(type(model.config))
    written: Mapping[str, Any] = {}
    # A family may write keys for llama.cpp alone. This was not made to be given every file.
    with contextlib.suppress(Exception):
        written = model.prepare_conversion(file.metadata)
    refused = {}
    for key, value in ignored.items():
        full = next(start + key for start in (*prefixes, "") if start + key in file.metadata)
        # `option_warnings` warns of an override that nothing reads.
        if (full in stored or key in declared) and not _is_stored_as(written.get(full), value):
            refused[full] = value
    if refused:
        raise refusal(file.path, name, refused)


def _is_stored_as(written: Any, value: Any) -> bool:
    """Whether a file would hold `value` for `written`. It rounds numbers to F32."""
    try:
        return np.shape(written) == np.shape(value) and bool(np.allclose(written, value, atol=0))
    except (TypeError, ValueError):
        return bool(written == value)


def _under(prefix: str, file: ModelFile, others: Container[object] = ()) -> dict[str, Any]:
    keys = {}
    for key, value in file.metadata.items():
        if key.startswith((prefix, *NAMESPACES)) or (
            key.startswith("tokenizer.") and key in others
        ):
            if isinstance(value, list | np.ndarray) and len(value) > _LONGEST_SETTING:
                raise ModelFileError(
                    f"{file.path} is damaged: {key[:100]} has {len(value):,} values, and the limit "
                    f"is {_LONGEST_SETTING:,}. Download or convert it again."
                )
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            keys[key.removeprefix(prefix)] = plain
    return keys


def _keys(
    config_type: type[nn.Config], file: ModelFile, name: str, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    known = {field.alias for field in config_type.model_fields.values()}
    if unknown := sorted(overrides.keys() - known):
        raise UnsupportedError(
            f"The architecture {name} has no {', '.join(unknown)}. Leave those options unset."
        )
    keys = _under(f"{name}.", file, known)
    # The embedding has a row for each token, whatever the vocab_size key says.
    if isinstance(tokens := file.metadata.get("tokenizer.ggml.tokens"), list):
        keys["vocab_size"] = len(tokens)
    return keys


def _validate(
    config_type: type[nn.Config], keys: dict[str, Any], file: ModelFile, prefix: str
) -> nn.Config:
    # A config also takes its fields by their names in Python, which a file's keys must not reach.
    fields = config_type.model_fields
    private = fields.keys() - {field.alias for field in fields.values()}
    try:
        return config_type.model_validate({k: v for k, v in keys.items() if k not in private})
    except ValidationError as error:
        remedy = "Check any RoPE options, correct a key with --override-kv, or use another file."
        if issubclass(config_type, nn.ImageConfig):
            remedy = "Use another file."
        raise ModelFileError(
            f"{file.path} has settings that cannot be run: {describe(error, prefix=prefix)}. "
            + remedy
        ) from None


def check_weights(module: nn.Module, file: ModelFile) -> list[str]:
    """What is wrong with the tensors that a module's weights are bound to."""
    problems = []
    used = set()
    stacked = {  # A file may have the heads' matrices as the rows of one.
        one.weight: (1, 1, math.prod(one.weight.shape[:2]), one.weight.shape[2])
        for one in module.layers_of(nn.HeadLinear)
        if one.weight
    }
    for _, weight in module.weights():
        tensor = file.tensors.get(weight.name)
        if weight.name in used:
            continue
        used.add(weight.name)
        if tensor is None:
            problems.append(f"{weight.name} is missing")
        elif _padded(tensor.shape) not in (_padded(weight.shape), stacked.get(weight)):
            problems.append(f"{weight.name} has the shape {tensor.shape}, not {weight.shape}")
        elif not tensor.nbytes:
            problems.append(f"{weight.name} has the shape {tensor.shape}, and so no values")
        elif not (tensor.type.holds_weights or (weight.integers and tensor.type is I32)):
            problems.append(
                f"{weight.name} has the type {tensor.type.name}, which is not for weights"
            )
    return problems


def _check_tensors(model: nn.Model, file: ModelFile, name: str, spare: set[str]) -> None:
    problems = check_weights(model, file)
    # A tensor that the forward pass ignored would make the answers quietly wrong.
    used = spare | {weight.name for _, weight in model.weights()}
    unused = (name for name in file.tensors if not (name in used or name.startswith(model.spare)))
    problems += [f"{name} is not part of it" for name in unused]
    if problems:
        shown = problems[:_MAX_PROBLEMS_SHOWN]
        if len(problems) > len(shown):
            shown.append(f"and {len(problems) - len(shown)} more")
        raise ModelFileError(
            f"{file.path} does not fit the architecture {name}:\n  "
            + "\n  ".join(shown)
            + "\nDownload or convert the model again, and check any metadata overrides."
        )


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape
