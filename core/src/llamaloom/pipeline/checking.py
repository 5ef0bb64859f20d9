"""Checks each step against its model's header, and says what makes two runs the same job."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..api import requests
from ..api.offers import Offer, Settings
from ..config.adapters import AdapterOptions
from ..config.engine import EngineOptions
from ..config.options import GenerationOptions
from ..engine.model import LoadedModel, require_result
from ..engine.sampling import SamplerChain, configure_samplers
from ..errors import InputError, LlamaloomError
from ..hookspecs import SamplerContext, Tokenizer, Vocabulary
from ..modelfile import ModelFile
from ..plugins import installed_plugins
from ..runtime.binding import bind_model
from ..runtime.tracing import survey
from .definition import SAMPLING_NEEDS, Pipeline, Stage
from .models import chats

_RESULTS = {"embed": "embeddings", "rerank": "scores"}
_SHAPING = {"n_ctx", "tokenizer", "kv_overrides", "cache_type_k", "cache_type_v"}
"""With RoPE and adapters, the options for loading that change results by more than rounding."""


def check_models(pipeline: Pipeline, paths: Mapping[str, Path | None]) -> None:
    """No weight is read. For a model that has no path, only the constraints are compiled."""
    for name, offer in pipeline.offers.items():
        path, load = paths[name], offer.load
        named = [one.path for one in (*load.lora, *load.control_vector)]
        for file in filter(None, (*named, load.mmproj, load.lookup_cache_static)):
            if not os.path.exists(file):
                raise InputError(
                    f"{pipeline.recipe.file.name}: models.{name}: {file} does not exist."
                )
        model = LoadedModel(path, _unread(offer), vocab_only=True) if path else None
        for stage in (one for one in pipeline.stages if one.model == name):
            try:
                if model:
                    _check_kind(stage, offer, model)
                if stage.step.needs in SAMPLING_NEEDS:
                    _start_samplers(offer, stage.sampling, model.tokenizer if model else None)
            except LlamaloomError as error:
                raise InputError(f"{pipeline.recipe.file.name}: {stage.where}: {error}") from None


def _unread(offer: Offer) -> EngineOptions:
    return offer.load.model_copy(update={"check_tensors": False})


def _check_kind(stage: Stage, offer: Offer, model: LoadedModel) -> None:
    graph = bind_model(model.file, model.plugins, offer.load.config_overrides())
    require_result(model.file, survey(graph).shapes, _RESULTS.get(stage.step.needs or "", "logits"))
    if stage.step.needs == "chat" or (stage.step.needs == "weigh" and chats(offer, model)):
        requests.make_chat(model, offer.template)
    if stage.step.needs == "embed" and offer.serving.pooling in ("none", "rank"):
        raise InputError(f"pooling = {offer.serving.pooling!r} gives no vector for a whole text.")


def _start_samplers(offer: Offer, sampling: Settings, tokenizer: Tokenizer | None) -> None:
    options = {k: v for k, v in sampling.items() if k not in GenerationOptions.model_fields}
    if tokenizer is None:  # The other options, and a grammar with <...>, may name tokens.
        safe = ["json_schema", "regex", "choices"]
        safe += ["grammar"] * ("<" not in (options.get("grammar") or ""))
        options = {name: options[name] for name in safe if name in options}
    samplers = configure_samplers(installed_plugins().pinned(offer.load.plugins), options)
    SamplerChain(samplers, SamplerContext(tokenizer or _Bytes(), [], np.random.default_rng(0)))


class _Bytes(Tokenizer):
    """Enough to compile a grammar with."""

    eos, end_tokens, control_tokens = 256, frozenset({256}), frozenset({256})

    def __init__(self) -> None:
        tokens = [*map(chr, range(256)), "</s>"]
        keys = {"tokenizer.ggml.model": "bytes", "tokenizer.ggml.tokens": tokens}
        super().__init__(Vocabulary(keys, source="bytes"))

    def encode(
        self, text: str, *, special: bool = False, literal: Sequence[tuple[int, int]] = ()
    ) -> list[int]:
        return list(text.encode(errors="surrogateescape"))

    def piece(self, token: int, *, special: bool = False) -> bytes:
        return bytes([token]) if token < 256 else b"</s>" * special


def fingerprint(pipeline: Pipeline, paths: Mapping[str, Path]) -> str:
    """Comments, paths, threads and devices are not in it. Changing it would orphan journals."""
    models = {name: _model(offer, paths[name]) for name, offer in pipeline.offers.items()}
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


def _model(offer: Offer, path: Path) -> dict[str, Any]:
    load = offer.load
    names = _SHAPING | AdapterOptions.model_fields.keys() - {"lora", "control_vector"}
    return {
        "file": _sample(path),
        "options": sorted(load.model_dump(include=names, exclude_defaults=True).items()),
        "rope": load.config_overrides(),
        "adapters": [(_sample(one.path), one.scale) for one in (*load.lora, *load.control_vector)],
        "chat": [offer.template, sorted(offer.chatting.items())],
        "pooling": offer.serving.pooling,
    }


def _sample(path: Path | str) -> str:
    with ModelFile(path) as file:
        keys = {k: v for k, v in file.metadata.items() if not k.startswith(("general.", "split."))}
        text = json.dumps(keys, sort_keys=True, default=lambda value: np.asarray(value).tolist())
        return hashlib.sha256(file.sample() + text.encode()).hexdigest()
