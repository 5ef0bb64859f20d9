"""The /embed of Text Embeddings Inference (TEI). Its /rerank is among the embedding routes."""

import asyncio
from typing import Any

from fastapi import Response
from pydantic import Field

from ...engine.requests.embedding_inputs import Truncation
from .. import fields
from ..http.context import Body, ContextDependency, Json, make_router
from ..http.errors import PlainErrorResponse
from .embeddings import SIDES, Direction, EmbeddingBody, pooled_embeddings

router = make_router(PlainErrorResponse)


class TeiEmbedBody(Body):
    """A request to TEI's /embed."""

    inputs: str | list[Any] = Field(examples=["Hello"])
    normalize: bool = True
    dimensions: int | None = Field(None, gt=0, description="keep only the first values")
    prompt_name: str | None = Field(None, description="one of the model's prompts, such as query")
    truncate: bool = Field(False, description="cut a text that is too long")
    truncation_direction: Direction | None = Field(None, description="the end that is cut off")


@router.post("/embed")
async def embed(body: TeiEmbedBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    served = await ctx.borrow(body.model, needs="embed")
    norm = 2 if body.normalize else -1
    asked = EmbeddingBody(
        input=body.inputs,
        dimensions=body.dimensions,
        embd_normalize=norm,
        prompt_name=body.prompt_name,
    )
    cut = Truncation(side=SIDES.get(body.truncation_direction)) if body.truncate else False
    vectors, _ = await pooled_embeddings(ctx, served, asked, truncate=cut)
    return await asyncio.to_thread(Json, vectors)
