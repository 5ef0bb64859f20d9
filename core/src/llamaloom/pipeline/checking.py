"""Checks each step against its model's header."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..api.capabilities import trace_outputs
from ..api.model_spec import ModelSpec
from ..api.params import Settings
from ..config.options import GenerationOptions
from ..engine.decoding.sampler_chain import SamplerChain, configure_samplers
from ..engine.model import require_result
from ..errors import InputError, LlamaloomError
from ..hookspecs import SamplerContext, Tokenizer, Vocabulary
from ..modelfile import ModelFile
from ..plugins import Plugins, installed_plugins
from ..runtime.planning.scheduler import make_tokenizer
from .definition import SAMPLING_NEEDS, Pipeline, Stage

_RESULTS = {"embed": "embeddings", "rerank": "scores"}


def check_models(pipeline: Pipeline, paths: Mapping[str, Path | None]) -> None:
    """Check each step against its model. For a model with no path, only compile constraints."""
    for name, spec in pipeline.specs.items():
        load = spec.load
        named = [one.path for one in (*load.lora, *load.control_vector)]
        for other in filter(None, (*named, *load.shards, load.mmproj, load.lookup_cache_static)):
            if not os.path.exists(other):
                raise InputError(f"{pipeline.file.name}: models.{name}: {other} does not exist.")
        plugins, file, tokenizer = installed_plugins().pinned(load.plugins), None, None
        if path := paths[name]:
            with ModelFile(path, overrides=load.kv_overrides, shards=load.shards) as file:
                tokenizer = make_tokenizer(file, plugins, load.tokenizer)
        for stage in (one for one in pipeline.stages if one.model == name):
            try:
                if file and tokenizer:
                    _check_kind(stage, spec, file, tokenizer, plugins)
                if stage.step.needs in SAMPLING_NEEDS:
                    _start_samplers(stage.sampling, tokenizer, plugins)
            except LlamaloomError as error:
                raise InputError(f"{pipeline.file.name}: {stage.where}: {error}") from None


def _check_kind(
    stage: Stage, spec: ModelSpec, file: ModelFile, tokenizer: Tokenizer, plugins: Plugins
) -> None:
    outputs, _ = trace_outputs(file, spec.load)
    require_result(file, outputs, _RESULTS.get(stage.step.needs or "", "logits"))
    if stage.step.needs == "chat" or (stage.step.needs == "weigh" and spec.has_template(file)):
        from ..chat import Chat

        Chat(tokenizer, file, plugins, template=spec.template)
    if stage.step.needs == "embed" and spec.serving.pooling in ("none", "rank"):
        raise InputError(f"pooling = {spec.serving.pooling!r} gives no vector for a whole text.")


def _start_samplers(sampling: Settings, tokenizer: Tokenizer | None, plugins: Plugins) -> None:
    options = {k: v for k, v in sampling.items() if k not in GenerationOptions.model_fields}
    if tokenizer is None:  # The other options, and a grammar with <...>, may name tokens.
        safe = ["json_schema", "regex", "choices"]
        safe += [] if "<" in (options.get("grammar") or "") else ["grammar"]
        options = {name: options[name] for name in safe if name in options}
    samplers = configure_samplers(plugins, options)
    SamplerChain(samplers, SamplerContext(tokenizer or _Bytes(), [], np.random.default_rng(0)))


class _Bytes(Tokenizer):
    """A byte tokenizer, which is enough to compile a grammar with."""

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
        return bytes([token]) if token < 256 else b"</s>" if special else b""
