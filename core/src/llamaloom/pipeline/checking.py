"""Checks each step against its model's header."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..api import requests
from ..api.offers import Offer, Settings
from ..config.engine import EngineOptions
from ..config.options import GenerationOptions
from ..engine.model import LoadedModel, require_result
from ..engine.sampling import SamplerChain, configure_samplers
from ..errors import InputError, LlamaloomError
from ..hookspecs import SamplerContext, Tokenizer, Vocabulary
from ..plugins import installed_plugins
from ..runtime.binding import bind_model
from ..runtime.tracing import survey
from .definition import SAMPLING_NEEDS, Pipeline, Stage

_RESULTS = {"embed": "embeddings", "rerank": "scores"}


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
    if stage.step.needs == "chat" or (
        stage.step.needs == "weigh" and offer.has_template(model.file)
    ):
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
