"""What makes two runs the same job."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..api.offers import Offer
from ..config.adapters import AdapterOptions
from ..modelfile import ModelFile
from .definition import Pipeline

_SHAPING = {"n_ctx", "tokenizer", "kv_overrides", "cache_type_k", "cache_type_v"}
"""With RoPE and adapters, the options for loading that change results by more than rounding."""


def fingerprint(pipeline: Pipeline, files: Mapping[str, str]) -> str:
    """Comments, paths, threads and devices are not in it. Changing it would orphan journals.

    `files` has each model's `file_digest`.
    """
    models = {name: _model(offer, files[name]) for name, offer in pipeline.offers.items()}
    steps = [
        {
            "uses": stage.uses,
            "keys": stage.step.model_dump(mode="json", exclude_unset=True),
            "model": models.get(stage.model or ""),
            "sampling": dict(sorted(stage.sampling.items())),
        }
        for stage in pipeline.stages
    ]
    return hashlib.sha256(json.dumps(steps, default=str).encode()).hexdigest()


def _model(offer: Offer, file: str) -> dict[str, Any]:
    load = offer.load
    names = _SHAPING | AdapterOptions.model_fields.keys() - {"lora", "control_vector"}
    return {
        "file": file,
        "options": sorted(load.model_dump(include=names, exclude_defaults=True).items()),
        "rope": load.config_overrides(),
        "adapters": [(_adapter(one.path), one.scale) for one in (*load.lora, *load.control_vector)],
        "chat": [offer.template, sorted(offer.chatting.items())],
        "pooling": offer.serving.pooling,
    }


def file_digest(file: ModelFile) -> str:
    keys = {k: v for k, v in file.metadata.items() if not k.startswith(("general.", "split."))}
    text = json.dumps(keys, sort_keys=True, default=lambda value: np.asarray(value).tolist())
    return hashlib.sha256(file.sample() + text.encode()).hexdigest()


def _adapter(path: Path | str) -> str:
    with ModelFile(path) as file:
        return file_digest(file)
