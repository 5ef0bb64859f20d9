"""Ollama's /api/embed, and the older /api/embeddings."""

import asyncio
import time

from fastapi import Response
from pydantic import Field

from ....engine.requests.embedding_inputs import Truncation
from ... import fields
from ...http import notes
from ...http.context import ContextDependency, Items, Json, make_router
from ...http.errors import PlainErrorResponse
from ..embeddings import EmbeddingBody, pooled_embeddings
from .common import ModelBody, borrow, nanoseconds, tagged

router = make_router(PlainErrorResponse)


class OllamaEmbedBody(ModelBody):
    """A request to Ollama's /api/embed. With no input, it loads the model."""

    input: str | Items[str] = Field([], examples=["Hello"])
    truncate: bool = Field(True, description="cut a text at the context, or at options.num_ctx")
    dimensions: int = Field(0, ge=0, description="keep only the first values; 0 is all")


class OllamaEmbeddingsBody(ModelBody):
    """A request to Ollama's /api/embeddings, whose vector is not normalized."""

    prompt: str = Field("", examples=["Hello"])


@router.post("/api/embed")
async def embed(body: OllamaEmbedBody, ctx: ContextDependency) -> Response:
    started = time.perf_counter()
    fields.report_unread(body.rest)
    served = await borrow(ctx, body, needs="embed")
    loading, options, length = time.perf_counter() - started, dict(body.options), served.context
    if body.truncate and type(options.get("num_ctx")) is int and 0 < options["num_ctx"] <= length:
        length = options.pop("num_ctx")
    fields.report_unread(options)
    vectors, counts = list[list[float]](), list[int]()
    if body.input:
        asked = EmbeddingBody(input=body.input, dimensions=body.dimensions or None)
        cut = Truncation(length) if body.truncate else False
        vectors, counts = await pooled_embeddings(ctx, served, asked, truncate=cut)
    if body.truncate and length in counts:
        notes.note(f"An input fills all {length} tokens, and any more of it was left out.")
    response = {
        "model": tagged(served.name),
        "embeddings": vectors,
        "total_duration": nanoseconds(time.perf_counter() - started),
        "load_duration": nanoseconds(loading),
        "prompt_eval_count": sum(counts),
    }
    return await asyncio.to_thread(Json, response)


@router.post("/api/embeddings")
async def embeddings(body: OllamaEmbeddingsBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    served = await borrow(ctx, body, needs="embed")
    fields.report_unread(body.options)
    if not body.prompt:
        return Json({"embedding": []})
    asked = EmbeddingBody(input=body.prompt, embd_normalize=-1)
    [vector], _ = await pooled_embeddings(ctx, served, asked, truncate=False)
    return Json({"embedding": vector})
