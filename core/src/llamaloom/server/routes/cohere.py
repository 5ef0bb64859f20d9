"""Cohere's /v2/rerank."""

import uuid

from fastapi import Response
from pydantic import Field

from ...engine.requests.pooling_request import relevance
from .. import fields
from ..http.context import Body, ContextDependency, Items, Json, make_router
from ..http.errors import MessageResponse
from .embeddings import run_ranking

router = make_router(MessageResponse)


class CohereRerankBody(Body):
    """A request to Cohere's /v2/rerank, which cuts documents that are too long."""

    query: str
    documents: Items[str] = Field(examples=[["A cat.", "A dog."]])
    top_n: int | None = Field(None, gt=0)
    max_tokens_per_doc: int = Field(4096, gt=0)


@router.post("/v2/rerank")
async def rerank(body: CohereRerankBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    served, requests = await run_ranking(
        ctx, body.model, body.query, body.documents, truncate=True, most=body.max_tokens_per_doc
    )
    scores = [relevance(served.model, request.results[0], raw=False) for request in requests]
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    tokens = {"input_tokens": sum(len(request.tokens) for request in requests)}
    return Json(
        {
            "id": str(uuid.uuid4()),
            "results": [{"index": index, "relevance_score": scores[index]} for index in best],
            "meta": {"api_version": {"version": "2"}, "tokens": tokens},
        }
    )
