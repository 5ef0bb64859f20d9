"""Finds the architecture plugin that claims a checkpoint's config.json."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from ... import nn
from ...config.validation import describe
from ...errors import ConversionError, UnsupportedError
from ...plugins import Plugins, unknown_family
from ..tokenizer import tokenizer_metadata
from .files import ROTATION_MANIFEST, interpreting, read_json
from .fp8 import is_fp8
from .int4 import is_int4
from .model_card import card_title
from .pooling import read_pooling

_LIST = "convert --print-supported-models"
_Families = dict[str, type[nn.Model]]


@dataclass(frozen=True)
class Family:
    """The architecture of a checkpoint, with the model built from its config."""

    architecture: str
    model: nn.Model
    hf_config: dict[str, Any]
    derived: dict[str, NDArray[np.float32]]
    """The weights that follow from the config, by their names in GGUF."""


class NoEncoderError(ConversionError):
    """A checkpoint has no vision encoder that a plugin converts."""


def read_family(
    folder: Path,
    plugins: Plugins,
    *,
    name: str | None = None,
    encoder: bool = False,
    target: Path | None = None,
) -> Family:
    """The language model, or else the `encoder` of images. `target` is a draft head's model."""
    path = folder / "config.json"
    if not path.exists():
        adapter = (folder / "adapter_config.json").exists()
        raise ConversionError(
            f"{folder} holds a LoRA adapter, not a whole model. Convert it, and use --lora."
            if adapter
            else f"{folder} has no config.json. Pass the folder that transformers saved a model in."
        )
    hf_config = read_json(path)
    with interpreting(path):
        # A model that sees images too has its language model's settings in a table of their own.
        outer = {key: value for key, value in hf_config.items() if value is not None}
        modules = read_pooling(folder)
        hf_config |= (hf_config.get("text_config") or {}) | outer | modules
        hf_config["_name_or_path"] = name or folder.resolve().name
        hf_config["_card_title"] = card_title(folder)
        if modules and not hf_config.get("tie_word_embeddings"):
            hf_config["tie_word_embeddings"] = None  # An embedding model need not have an output.
        quantized = hf_config.get("quantization_config")
        if quantized and not (
            quantized.get("quant_method") == "mxfp4" or is_fp8(quantized) or is_int4(quantized)
        ):
            raise ConversionError(
                f"{path} describes a checkpoint that is already quantized "
                f"({quantized.get('quant_method', 'quantization_config')}). "
                "Use the original F32, F16, BF16 or FP8 checkpoint, or a GGUF file of this model."
            )
        if (folder / ROTATION_MANIFEST).exists():
            raise ConversionError(
                f"{folder / ROTATION_MANIFEST} says that the weights are stored after a Hadamard "
                "transform, which is not supported. Use the original checkpoint."
            )
        classes = hf_config.get("architectures")
        if not classes or not isinstance(classes, list):
            raise ConversionError(
                f"{path} does not say which family the model belongs to. "
                'Add its class in transformers, as in "architectures": ["...ForCausalLM"].'
            )
        if encoder:
            architecture, model_type = _claim_encoder(hf_config, plugins, path)
            hf_config = _encoder_config(model_type, hf_config, folder, plugins)
        else:
            architecture, model_type, hf_config = _claim(hf_config, plugins, path)
        if target:
            hf_config["target_config"] = _target_config(target, model_type, folder)
        try:
            model = model_type(model_type.config_type.from_hf(hf_config))
        except ValidationError as error:
            problems = _with_hf_names(describe(error), model_type.config_type)
            raise ConversionError(f"{path} is invalid: {problems}. Correct it.") from None
        except UnsupportedError as error:
            kind = NoEncoderError if encoder else ConversionError
            raise kind(f"{path}: {error} Use another model.") from None
        if "score_token_ids" in modules and not encoder and not getattr(model.config, "labels", []):
            raise ConversionError(
                f"{folder / 'modules.json'} has a LogitScore module, but the {architecture} "
                "family cannot rerank. Use another model."
            )
        derived = {
            prefix + attribute: values
            for prefix, module in model.modules()
            for attribute, values in module.derive_weights(hf_config).items()
        }
    return Family(architecture, model, hf_config, derived)


def _target_config(target: Path, family: type[nn.Model], folder: Path) -> dict[str, Any]:
    if not issubclass(family, nn.DraftModel):
        raise ConversionError(f"{folder} holds no draft head. Leave --target-model-dir out.")
    if not (config := read_json(target / "config.json")):
        raise ConversionError(f"{target} has no config.json. Pass the target model's folder.")
    return {**config, **(config.get("text_config") or {})}


def _families(plugins: Plugins) -> tuple[_Families, _Families, list[str]]:
    """The language models, the image encoders, and what is wrong with the plugins that fail."""
    suspects = [str(failure) for failure in plugins.failures]
    families = dict(plugins.architectures.usable(suspects))
    encoders: _Families = {
        n: one for n, one in families.items() if issubclass(one, nn.ImageEncoder)
    }
    return {n: one for n, one in families.items() if n not in encoders}, encoders, suspects


def _claimant(families: _Families, classes: list[str], plugins: Plugins) -> str | None:
    """The one of `families` that converts these classes of transformers."""
    names = [n for n, one in families.items() if any(c in one.hf_classes for c in classes)]
    return plugins.architectures.choose(names, f"The conversion of {classes[0]}") if names else None


def _encoder_claimant(
    encoders: _Families, hf_config: dict[str, Any], plugins: Plugins
) -> str | None:
    """A class may take several kinds of encoder, so one that names this kind comes first."""
    classes, kind = (
        hf_config["architectures"],
        (hf_config.get("vision_config") or {}).get("model_type"),
    )
    claiming = {n: one for n, one in encoders.items() if any(c in one.hf_classes for c in classes)}
    naming = {
        name: one
        for name, one in claiming.items()
        if kind in one.config_type.hf_requires.get("model_type", ())
    }
    return _claimant(naming or claiming, classes, plugins)


def _hf_classes(families: _Families) -> list[str]:
    return sorted({one for family in families.values() for one in family.hf_classes})


def _claim(
    hf_config: dict[str, Any], plugins: Plugins, path: Path
) -> tuple[str, type[nn.Model], dict[str, Any]]:
    classes, (models, encoders, suspects) = hf_config["architectures"], _families(plugins)
    models = {name: one for name, one in models.items() if one.converts(hf_config)}
    heads = [
        n for n, f in models.items() if issubclass(f, nn.DraftModel) and f.hf_claims(hf_config)
    ]
    if heads:
        head = plugins.architectures.choose(heads, f"The conversion of {classes[0]}")
        return head, models[head], hf_config
    if name := _claimant(models, classes, plugins):
        return name, models[name], hf_config
    if name := _encoder_claimant(encoders, hf_config, plugins):
        # Such a class takes any language model, and names it by its type.
        defaults = cast(type[nn.ImageEncoder], encoders[name]).hf_text_defaults
        text = {**defaults, **(hf_config.get("text_config") or {})}
        kind = str(text.get("model_type"))
        wanted = f"{kind}ForCausalLM".replace("_", "").lower()
        found = [one for one in _hf_classes(models) if one.lower() == wanted]
        if name := _claimant(models, found, plugins):
            return name, models[name], text | hf_config | {"architectures": found}
        classes = [f"{classes[0]} with a language model of the type {kind}"]
    problem = f"{path} describes a {' or '.join(classes)}, which no installed plugin converts."
    known = _hf_classes(models | encoders)
    raise ConversionError(unknown_family(" ".join([problem, *suspects]), classes[0], known, _LIST))


def _claim_encoder(
    hf_config: dict[str, Any], plugins: Plugins, path: Path
) -> tuple[str, type[nn.Model]]:
    classes, (_, encoders, suspects) = hf_config["architectures"], _families(plugins)
    if name := _encoder_claimant(encoders, hf_config, plugins):
        return name, encoders[name]
    message = (
        f"{path} describes a {' or '.join(classes)}, which has no vision encoder that an installed "
        f"plugin converts. `llamaloom {_LIST} --mmproj` lists those that have one."
    )
    raise NoEncoderError(" ".join([message, *suspects]))


def _encoder_config(
    family: Any, whole: dict[str, Any], folder: Path, plugins: Plugins
) -> dict[str, Any]:
    """See `nn.ImageConfig`."""
    processor = {**family.hf_processor_defaults, **read_json(folder / "preprocessor_config.json")}
    processor |= read_json(folder / "processor_config.json").get("image_processor") or {}
    if not processor:
        raise NoEncoderError(
            f"{folder} has no preprocessor_config.json, which says how images are prepared. "
            "Save the model's processor there with transformers' save_pretrained."
        )
    whole = {**family.hf_text_defaults, **whole}

    def token_id(text: str) -> int:
        keys = tokenizer_metadata(folder, whole, whole["vocab_size"], plugins)
        tokens: list[str] = keys["tokenizer.ggml.tokens"]
        if text not in tokens:
            raise UnsupportedError(f"The tokenizer lacks {text}, which images need.")
        return tokens.index(text)

    own = {"whole": whole, "processor": processor, "token_id": token_id}
    return {
        **whole["vision_config"],
        "quantization_config": whole.get("quantization_config"),
        **own,
    }


def _with_hf_names(problems: str, config_type: type[nn.Config]) -> str:
    """pydantic names a setting by its field or GGUF key, and the user sees neither in the file."""
    names = {
        ours: theirs[0]
        for name, field in config_type.model_fields.items()
        if (theirs := config_type.hf_names(name))
        for ours in (name, field.alias)
    }
    return re.sub(r"(?:^|(?<=; ))\S+(?= is )", lambda m: names.get(m[0], m[0]), problems)
