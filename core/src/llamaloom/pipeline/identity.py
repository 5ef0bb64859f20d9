"""What makes two runs the same job."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import __version__
from ..api.model_spec import ModelSpec
from ..config.adapters import AdapterOptions
from ..errors import LlamaloomError
from ..modelfile import ModelFile
from ..modelfile.digest import WeightsDigest
from .definition import Pipeline

_SHAPING = {"n_ctx", "tokenizer", "kv_overrides", "cache_type_k", "cache_type_v"}
"""With RoPE and adapters, the options for loading that change results by more than rounding."""
_DEFAULTS_KEYS = "general.sampling.", "general.sentence_transformers."


class JobIdentity(NamedTuple):
    """Digests of a job. Comments, paths, threads and devices are not in them.

    Changing `pipeline` or `models` would orphan journals.
    """

    pipeline: str
    """Of the steps, the options, and each model's keys and samples of its weights."""
    models: str
    """Of all the weights of the models and adapters, and of their sampling and text settings."""
    stages: tuple[str, ...]
    """For each step, of all that an answer of its model depends on besides the call."""


def identify(pipeline: Pipeline, paths: Mapping[str, Path]) -> JobIdentity:
    """`paths` has each model's file."""
    models, contents, encoders = {}, {}, {}
    for name, spec in pipeline.specs.items():
        load = spec.load
        adapters = [_digests(one.path) for one in (*load.lora, *load.control_vector)]
        sampled, whole = _digests(paths[name], load.kv_overrides, load.shards)
        models[name] = _model(spec, sampled, [one for one, _ in adapters])
        contents[name] = [whole, *(one for _, one in adapters)]
        encoders[name] = _encoder(spec)
    steps = [
        {
            "uses": stage.uses,
            "keys": stage.step.model_dump(mode="json", exclude_unset=True),
            "model": models.get(stage.model or ""),
            "sampling": dict(sorted(stage.sampling.items())),
        }
        for stage in pipeline.stages
    ]
    used = [contents.get(stage.model or "") for stage in pipeline.stages]
    stages = (
        [__version__, step["model"], step["sampling"], weights, encoders.get(stage.model or "")]
        for stage, step, weights in zip(pipeline.stages, steps, used, strict=True)
    )
    return JobIdentity(_digest(steps), _digest(used), tuple(map(_digest, stages)))


def _encoder(spec: ModelSpec) -> list[Any]:
    """What a model's view of an image depends on."""
    _, load = spec.fetch()
    with contextlib.suppress(LlamaloomError):  # Loading it says what is wrong.
        if path := load.encoder_path():
            return [_digests(path), load.image_min_tokens, load.image_max_tokens]
    return []


def _model(spec: ModelSpec, file: str, adapters: list[str]) -> dict[str, Any]:
    load = spec.load
    names = _SHAPING | AdapterOptions.model_fields.keys() - {"lora", "control_vector"}
    scales = [one.scale for one in (*load.lora, *load.control_vector)]
    return {
        "file": file,
        "options": sorted(load.model_dump(include=names, exclude_defaults=True).items()),
        "rope": load.config_overrides(),
        "adapters": list(zip(adapters, scales, strict=True)),
        "chat": [spec.template, sorted(spec.chatting.items())],
        "pooling": spec.serving.pooling,
    }


def _digests(
    path: Path | str, overrides: Mapping[str, Any] | None = None, shards: Sequence[str] = ()
) -> tuple[str, str]:
    """A file's part in each of an `JobIdentity`'s digests."""
    with ModelFile(path, overrides=overrides, shards=shards) as file:
        keys = {k: v for k, v in file.metadata.items() if not k.startswith(("general.", "split."))}
        text = json.dumps(keys, sort_keys=True, default=lambda value: np.asarray(value).tolist())
        defaults = sorted(one for one in file.metadata.items() if one[0].startswith(_DEFAULTS_KEYS))
        with contextlib.closing(WeightsDigest(file)) as weights:
            whole = _digest([weights.hexdigest(), defaults])
        return hashlib.sha256(file.sample() + text.encode()).hexdigest(), whole


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()
