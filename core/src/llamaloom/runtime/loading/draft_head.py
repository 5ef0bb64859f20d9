"""Adds a draft head to a model: the MTP layer of its own file, or a head from another file."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import nn
from ...errors import InputError, ModelFileError, UnsupportedError
from ...modelfile import ModelFile
from ...plugins import Plugins
from ..definition import DRAFT_PREFIX, ModelDefinition
from ..graph.tracing import trace_draft
from .activation_precision import bind_activation_precision
from .model_loader import architecture_name, bind_draft_model, blaming, check_weights, read_config
from .weight_scales import bind_scales, read_cache_scales

_VOCABULARY = "d2t"


def has_mtp(config: nn.Config, file: ModelFile) -> bool:
    """Some files count MTP layers that they do not hold."""
    first = config.layers - config.draft_layers
    return bool(config.draft_layers) and f"blk.{first}.nextn.eh_proj.weight" in file.tensors


def is_draft_head(file: ModelFile, plugins: Plugins) -> bool:
    """Whether a file that is given as a draft model cannot run without its target."""
    name, catalog = architecture_name(file), plugins.architectures
    if name in catalog.offers and issubclass(catalog.load(name), nn.DraftModel):
        return True
    return _holds_only_mtp(file)


def with_mtp(definition: ModelDefinition, file: ModelFile) -> ModelDefinition:
    """Add the file's first MTP layer to the model."""
    head, path = _mtp(definition.model, definition.model.config, file)
    return _attached(definition, file, head, path)


def with_draft_file(
    definition: ModelDefinition,
    target: ModelFile,
    file: ModelFile,
    plugins: Plugins,
    overrides: Mapping[str, Any],
) -> ModelDefinition:
    """Add the head that `file` holds to the model of `target`, whose `overrides` these are."""
    model, definition = definition.model, definition._replace(draft_path=file.path)
    head: nn.DraftHead
    try:
        if _holds_only_mtp(file):
            if architecture_name(file) != architecture_name(target):
                raise InputError(f"It is the MTP layer of a {architecture_name(file)} model.")
            config = read_config(type(model.config), file, overrides)
            if (config.width, config.vocab_size) != (model.config.width, model.config.vocab_size):
                raise InputError("It is the MTP layer of a model of another size.")
            head, path = _mtp(model, config, file)
            path = DRAFT_PREFIX + path
        elif not isinstance(model, nn.Decoder):
            raise InputError("That is no decoder.")
        else:
            head, path = bind_draft_model(file, plugins, model), DRAFT_PREFIX.removesuffix(".")
    except InputError as error:
        raise InputError(
            f"{file.path} cannot draft for {target.path}. {error} Use this model's own draft head."
        ) from None
    vocabulary = _read_vocabulary(file, model.config.vocab_size)
    definition = definition._replace(draft_vocabulary=vocabulary)
    return _attached(definition, target.joined(file, DRAFT_PREFIX), head, path)


def _holds_only_mtp(file: ModelFile) -> bool:
    layers = [name for name in file.tensors if name.startswith("blk.")]
    return any(".nextn." in n for n in layers) and not any(n.startswith("blk.0.") for n in layers)


def _mtp(model: nn.Model, config: nn.Config, file: ModelFile) -> tuple[nn.DraftHead, str]:
    """The head, and the start of its tensors' names."""
    if not has_mtp(config, file):
        raise InputError(f"{file.path} has no MTP layer. Leave --mtp out, or use another file.")
    first = config.layers - config.draft_layers
    if not (isinstance(model, nn.Decoder) and model.runs_mtp):
        name = architecture_name(file)
        raise UnsupportedError(f"The architecture {name} runs no MTP layer. Use --lookup or -md.")
    return model.mtp(config.at(first)), f"blk.{first}"


def _attached(
    definition: ModelDefinition, file: ModelFile, head: nn.DraftHead, path: str
) -> ModelDefinition:
    """Bind the head's weights and make it a part of the model, which is then planned as one."""
    model, holder = definition.model, nn.Module()
    if head.layers_of(nn.Recurrent):
        raise UnsupportedError("A draft head with recurrent layers is not supported.")
    vars(holder)[path] = vars(model)[path] = head
    if isinstance(head, nn.MTP) and head.unnumbered:
        vars(root := nn.Module()).update({str(n): one for n, one in enumerate(head.unnumbered)})
        name = DRAFT_PREFIX.removesuffix(".")
        vars(holder)[name] = vars(model)[name] = root
    holder.bind(file.tensors)
    bind_scales(model, file.tensors)
    bind_activation_precision(model, file)
    read_cache_scales(model, file)
    if not (problems := check_weights(holder, file)):
        with blaming(file):
            found = trace_draft(model, head, tokens=2, outputs=2).results[0].shape[-1]
        vocabulary = definition.draft_vocabulary
        if found == (wanted := model.config.vocab_size if vocabulary is None else len(vocabulary)):
            return definition._replace(head=head)
        problems = [f"it gives {found:,} logits for {wanted:,} tokens"]
    raise ModelFileError(
        f"{definition.draft_path or file.path} has a draft head that does not fit: "
        f"{problems[0]}. Download or convert it again."
    )


def _read_vocabulary(file: ModelFile, vocab_size: int) -> NDArray[np.int64] | None:
    if (tensor := file.tensors.get(_VOCABULARY)) is None:
        return None
    tokens = file.read(tensor).view("<i8") if tensor.type.name == "I64" else np.array([-1])
    if not tokens.size or not 0 <= tokens.min() <= tokens.max() < vocab_size:
        raise InputError(
            f"{file.path} drafts tokens that are not among the model's {vocab_size:,}. "
            "Use this model's own draft head."
        )
    return tokens
