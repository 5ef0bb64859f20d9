"""Ollama's /api/tags, /api/show, /api/ps and /api/version."""

import time
from pathlib import Path
from typing import Any

from fastapi import Response
from pydantic import Field

from .... import __version__
from ... import fields
from ...http.context import Body, ContextDependency, Json, make_router
from ...http.errors import PlainErrorResponse
from ...registry import ModelEntry, in_background
from ...served_model import ServedModel
from .common import FOREVER, tagged, timestamp
from .header import describe, summarize

router = make_router(PlainErrorResponse)
OLLAMA_VERSION = "0.12.11"
"""The release of Ollama whose API this is. Clients refuse old ones, so ours would not do."""


class OllamaShowBody(Body):
    """A request to Ollama's /api/show."""

    name: str | None = Field(None, description="the older name of model")
    verbose: bool = Field(False, description="give the arrays of model_info too")


@router.get("/api/version")
@router.head("/api/version", include_in_schema=False)
async def version() -> Response:
    return Json({"version": OLLAMA_VERSION, "llamaloom": __version__})


@router.get("/api/tags")
@router.head("/api/tags", include_in_schema=False)
async def tags(ctx: ContextDependency) -> Response:
    ctx.server.model_registry.refresh()
    entries = list(ctx.server.model_registry.entries)
    return Json({"models": await ctx.prepare(lambda: list(map(_listed, entries)))})


@router.get("/api/ps")
async def ps(ctx: ContextDependency) -> Response:
    entries = ctx.server.model_registry.entries
    loaded = [(entry, _running(entry, entry.served)) for entry in entries if entry.served]
    models = await ctx.prepare(lambda: [_listed(entry) | running for entry, running in loaded])
    return Json({"models": models})


@router.post("/api/show")
async def show(body: OllamaShowBody, ctx: ContextDependency) -> Response:
    fields.report_unread(body.rest)
    entry = ctx.server.model_registry.find(body.model or body.name)
    spec, path = entry.spec, _loaded_path(entry) or (await in_background(entry.spec.fetch))[0]
    context = entry.served.context if entry.served else spec.load.n_ctx
    return await ctx.prepare(lambda: Json(describe(spec, path, context, verbose=body.verbose)))


def _loaded_path(entry: ModelEntry) -> Path | None:
    return served.path if (served := entry.served) else None


def _listed(entry: ModelEntry) -> dict[str, Any]:
    name, summary = tagged(entry.spec.name), summarize(entry.spec, _loaded_path(entry))
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(summary.modified),
        "size": summary.size,
        "digest": summary.digest,
        "details": summary.details,
    }


def _running(entry: ModelEntry, served: ServedModel) -> dict[str, Any]:
    usage = served.plan.usage()
    return {
        "size": sum(used.total for used in usage.values()),
        "size_vram": sum(used.total for device, used in usage.items() if not device.is_cpu),
        "expires_at": timestamp(entry.expires_at or time.time() + FOREVER),
        "context_length": served.context,
    }
