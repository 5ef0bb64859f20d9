"""The embedding and reranking routes."""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from fastapi import Response
from pydantic import Field

from ...api.openai import shapes
from ...api.openai.responses import embedding_list, embedding_usage, encode_vector
from ...engine.requests import pooling_request
from ...engine.requests.base import Floats
from ...engine.requests.embedding_inputs import Truncation
from ...engine.requests.pooling_request import PoolingRequest
from ...errors import InputError
from ...modelfile.embedding import TruncationSide
from .. import fields, prompts
from ..generation import check_total, run
from ..http.context import Body, ContextDependency, Items, Json, RequestContext, make_router
from ..served_model import ServedModel

router = make_router()
_INT16_PEAK = 32760  # llama.cpp's.
_TRUNCATE = "cut a text that is too long, where sentence-transformers does"
Direction = Literal["left", "Left", "right", "Right"]
SIDES: dict[str | None, TruncationSide] = {"left": "left", "Left": "left"}
SIDES |= {"right": "right", "Right": "right"}


class EmbeddingBody(Body):
    """A request for embeddings, in OpenAI's or llama-server's form."""

    input: str | list[Any] | None = Field(None, examples=["Hello"])
    content: str | list[Any] | None = Field(None, description="the same as input")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, gt=0, description="keep only the first values")
    prompt_name: str | None = Field(None, description="one of the model's prompts, such as query")
    embd_normalize: int | None = Field(None, ge=-1, le=16, description="as --embd-normalize")
    truncate: bool = Field(False, description=_TRUNCATE)


class RerankBody(Body):
    """A request to rank documents by their relevance to a query."""

    query: str
    documents: Items[str | dict[str, Any]] | None = Field(None, examples=[["A cat.", "A dog."]])
    texts: Items[str] | None = Field(None, description="in place of documents, for TEI's form")
    top_n: int | None = Field(None, ge=0)
    return_documents: bool = False
    return_text: bool = False
    raw_scores: bool | None = Field(
        None, description="logits, or else probabilities, which are the default with texts"
    )
    truncate: bool = Field(False, description=_TRUNCATE)
    truncation_direction: Direction | None = Field(
        None, description="the end that truncate cuts off"
    )


@router.post("/v1/embeddings", responses={200: {"model": shapes.CreateEmbeddingResponse}})
async def embeddings(body: EmbeddingBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, needs="embed")
    if served.inputs.pooling() == "none":
        raise InputError("The pooling is none, which OpenAI's form cannot hold. Use /embedding.")
    prepare = functools.partial(_embedding_requests, ctx, served, body, body.truncate)
    requests = await _run_pooling(ctx, served, prepare)

    def respond() -> Response:
        vectors = (_vectors(served, body, request)[0] for request in requests)
        usage = embedding_usage(requests)
        return Json(embedding_list(vectors, body.encoding_format, model=served.name, usage=usage))

    return await asyncio.to_thread(respond)


@router.post("/embedding")
@router.post("/embeddings", include_in_schema=False)
async def embedding(body: EmbeddingBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, needs="embed")
    prepare = functools.partial(_embedding_requests, ctx, served, body, body.truncate)
    requests = await _run_pooling(ctx, served, prepare)

    def result(index: int) -> dict[str, Any]:
        rows = _vectors(served, body, requests[index])
        return {"index": index, "embedding": [encode_vector(r, body.encoding_format) for r in rows]}

    return await asyncio.to_thread(lambda: Json(list(map(result, range(len(requests))))))


@router.post("/v1/rerank")
@router.post("/v1/reranking", include_in_schema=False)
@router.post("/rerank", include_in_schema=False)
@router.post("/reranking", include_in_schema=False)
async def rerank(body: RerankBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    given = body.texts if body.documents is None else body.documents
    texts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in given or ()]
    if not all(isinstance(text, str) for text in texts):
        raise InputError('Each of the documents should be a string, or {"text": ...}.')
    cut = Truncation(side=SIDES.get(body.truncation_direction)) if body.truncate else False
    served, requests = await run_ranking(ctx, body.model, body.query, texts, truncate=cut)
    if body.documents is not None and body.raw_scores is None:
        scores = [request.results[0].item(0) for request in requests]  # As llama-server does.
    else:
        raw = bool(body.raw_scores)
        scores = [
            pooling_request.relevance(served.model, request.results[0], raw=raw)
            for request in requests
        ]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    results: list[dict[str, Any]] = []
    for index in best:
        text = {"text": texts[index]} if body.return_text or body.return_documents else {}
        if body.documents is None:
            results.append({"index": index, "score": scores[index]} | text)
        else:
            document = {"document": text} if text else {}
            results.append({"index": index, "relevance_score": scores[index]} | document)
    if body.documents is None:
        return Json(results)
    usage = embedding_usage(requests)
    return Json({"model": served.name, "object": "list", "usage": usage, "results": results})


async def pooled_embeddings(
    ctx: RequestContext, served: ServedModel, body: EmbeddingBody, *, truncate: bool | Truncation
) -> tuple[list[list[float]], list[int]]:
    """Each input's embedding, and its number of tokens."""
    if served.inputs.pooling() == "none":
        raise InputError("The pooling is none, and this route has one vector for each text.")
    prepare = functools.partial(_embedding_requests, ctx, served, body, truncate)
    requests = await _run_pooling(ctx, served, prepare)
    vectors = (_vectors(served, body, request)[0].tolist() for request in requests)
    return await asyncio.to_thread(lambda: list(vectors)), [len(one.tokens) for one in requests]


async def run_ranking(
    ctx: RequestContext,
    name: str | None,
    query: str,
    documents: list[str],
    *,
    truncate: bool | Truncation,
    most: int | None = None,
) -> tuple[ServedModel, list[PoolingRequest]]:
    """Score each document, or its first `most` tokens, against the query."""
    _check_count(ctx, len(documents), "documents")
    served = await ctx.borrow(name, needs="rerank")

    def shortened(text: str) -> str:
        if most is None or len(tokens := served.model.tokenizer.encode(text)) <= most:
            return text
        return served.detokenize(tokens[:most])

    def prepare() -> list[PoolingRequest]:
        for text in query, *documents:
            ctx.check_text(served, text)
        check_total(len(documents) * len(query) // 16)  # Each pair has the query again.
        return served.inputs.rankings(query, list(map(shortened, documents)), truncate=truncate)

    return served, await _run_pooling(ctx, served, prepare)


async def _run_pooling(
    ctx: RequestContext, served: ServedModel, prepare: Callable[[], list[PoolingRequest]]
) -> list[PoolingRequest]:
    requests = await ctx.prepare(prepare)
    started = time.perf_counter()
    await run(ctx, served, requests)
    seconds = time.perf_counter() - started
    ctx.server.metrics.prefilled(embedding_usage(requests)["total_tokens"], seconds)
    return requests


def _embedding_requests(
    ctx: RequestContext, served: ServedModel, body: EmbeddingBody, truncate: bool | Truncation
) -> list[PoolingRequest]:
    fields.report_unread(body.rest)
    model, pooling = served.model, served.inputs.pooling()
    if (given := body.content if body.input is None else body.input) is None:
        raise InputError("input is missing. Give a text, tokens, or a list of either.")
    given, _ = prompts.split_prompts(given)
    _check_count(ctx, len(given), "input")
    for one in given:
        ctx.check_text(served, one)
    width = pooling_request.result_width(model, pooling)
    if (body.dimensions or 0) > width:
        raise InputError(f"dimensions is {body.dimensions}, and this model has {width}.")
    tokens = functools.partial(prompts.mixed_tokens, model, add_special=True, special=False)
    inputs = [one if isinstance(one, str) else tokens(one) for one in given]
    requests = served.inputs.embeddings(
        inputs, normalize=False, truncate=truncate, prompt_name=body.prompt_name
    )
    if pooling == "none":
        check_total(sum(len(request.tokens) for request in requests) * width // 8)
    return requests


def _vectors(served: ServedModel, body: EmbeddingBody, request: PoolingRequest) -> Floats:
    """A request's embedding, or one for each token. Only pooled embeddings are normalized."""
    rows: Floats = np.atleast_2d(request.results[0])[:, : body.dimensions]
    default = served.spec.serving.embd_normalize
    norm = default if body.embd_normalize is None else body.embd_normalize
    if norm >= 0 and served.inputs.pooling() not in ("none", "rank"):
        size = float(np.linalg.norm(rows[0].astype(np.float64), norm or np.inf))
        rows = (rows / max(size, 1e-12) * (1 if norm else _INT16_PEAK)).astype(np.float32)
    return rows


def _check_count(ctx: RequestContext, count: int, name: str) -> None:
    most = ctx.server.options.max_inputs
    if not 0 < count <= most:
        raise InputError(f"{name} has {count} texts. Give 1 to {most} (--max-inputs).")
