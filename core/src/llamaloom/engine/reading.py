"""Jobs that sample nothing: embeddings, scores of pairs, logits and intermediates."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, get_args

import numpy as np

from ..errors import ComputeError, InputError
from .jobs import Floats, Job
from .model import LoadedModel

Pooling = Literal["none", "mean", "cls", "last", "rank"]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
"""In the order of their numbers in GGUF."""


class Reading(Job):
    """It leaves the wanted rows of each name in `results`, after `reduce`."""

    results: list[Floats]

    def __init__(
        self,
        tokens: list[int],
        wanted: range,
        names: tuple[str, ...] = ("logits",),
        reduce: Callable[[Floats], Floats] = lambda rows: rows,
    ) -> None:
        super().__init__(tokens, wanted)
        self.names, self._reduce = names, reduce
        self._chunks: list[list[Floats]] = []

    def take(self, position: int, results: list[Floats]) -> None:
        self._chunks.append(results)
        if not self.wanted:
            chunks, self._chunks = self._chunks, []
            self.results = [self._reduce(np.concatenate(c)) for c in zip(*chunks, strict=True)]


def own_pooling(model: LoadedModel) -> Pooling | None:
    plan = model.runner.plan
    if plan.model.config.pooling is not None:
        return POOLINGS[int(plan.model.config.pooling)]
    return "rank" if "scores" in plan.survey.shapes else None


def embeddings(
    model: LoadedModel,
    inputs: Sequence[list[int]],
    *,
    pooling: Pooling,
    normalize: bool,
    truncate: bool,
) -> list[Reading]:
    """Scores are never normalized."""
    if pooling not in POOLINGS:
        raise InputError(f"pooling is {pooling!r:.40}. Use one of {', '.join(POOLINGS)}.")
    name = "scores" if pooling == "rank" else "embeddings"
    model.require(name)

    def reduce(rows: Floats) -> Floats:
        pooled = rows if pooling == "none" else rows.mean(0, dtype=np.float64).astype(np.float32)
        if not np.isfinite(pooled).all():
            raise ComputeError(f"The model's {name} are not finite. Its weights may be damaged.")
        if normalize and pooling != "rank":
            pooled /= np.maximum(np.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)
        return pooled

    jobs, context = [], model.runner.plan.context
    for index, tokens in enumerate(inputs):
        if truncate and len(tokens) > context:
            closing = tokens[-1:] if model.tokenizer.adds_eos else []
            tokens = tokens[: context - len(closing)] + closing
        model.check_length(tokens, what="The input" + f" at index {index}" * (len(inputs) > 1))
        wanted = range(len(tokens))
        if pooling not in ("none", "mean"):
            last = pooling == "last" or (pooling == "rank" and model.runner.plan.causal)
            wanted = wanted[-1:] if last else wanted[:1]
        jobs.append(Reading(tokens, wanted, (name,), reduce))
    return jobs


def pairs(
    model: LoadedModel, query: str, documents: Sequence[str], *, truncate: bool
) -> list[Reading]:
    """Each is: start, query, separator, document, separator. A cut shortens the longer text."""
    model.require("scores")
    plan, tokenizer = model.runner.plan, model.tokenizer
    if isinstance(template := model.file.metadata.get("tokenizer.chat_template.rerank"), str):
        inputs = [_filled(model, template, query, text, truncate) for text in documents]
        return embeddings(model, inputs, pooling="rank", normalize=False, truncate=False)
    start = [] if tokenizer.bos is None or not tokenizer.adds_bos else [tokenizer.bos]
    separator = [] if tokenizer.eos is None else [tokenizer.eos]
    between = separator * plan.model.pair_separators
    room = max(0, plan.context - len(start + between + separator))
    asked, inputs, splits = tokenizer.encode(query), [], []
    for document in documents:
        first, second = asked, tokenizer.encode(document)
        if truncate:
            first = first[: max(room - len(second), room // 2)]
            second = second[: room - len(first)]
        inputs.append(start + first + between + second + separator)
        splits.append(len(start + first + between))
    jobs = embeddings(model, inputs, pooling="rank", normalize=False, truncate=False)
    if plan.survey.limits.get("segments", 0) > 1:
        for job, split in zip(jobs, splits, strict=True):
            job.segments = [0] * split + [1] * (len(job.tokens) - split)
    return jobs


def _filled(
    model: LoadedModel, template: str, query: str, document: str, truncate: bool
) -> list[int]:
    """Only the template's own text gives control tokens. A cut shortens the document."""
    while True:
        text, literal = "", []
        for part in re.split(r"(\{query\}|\{document\})", template):
            given = {"{query}": query, "{document}": document}.get(part)
            literal += [(len(text), len(text + given))] if given else []
            text += part if given is None else given
        tokens = model.tokenizer.encode(text, special=True, literal=literal)
        if not (truncate and document) or (over := len(tokens) - model.runner.plan.context) <= 0:
            return tokens
        shorter = model.pieces(model.tokenizer.encode(document)[:-over]).decode(errors="ignore")
        document = document[: min(len(shorter), len(document) - 1)]
