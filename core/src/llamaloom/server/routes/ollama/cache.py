"""Ollama's /api/pull and /api/delete. They change the disk, so each needs a flag."""

import asyncio
import contextlib
import hashlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse
from pydantic import Field
from starlette.types import Receive, Scope, Send

from ....errors import DownloadError, InputError, ModelNotFoundError
from ....hub.catalog import find_cached
from ....hub.pull import pull_model
from ....hub.removal import remove_model
from ... import fields
from ...http.context import Body, ContextDependency, Json, RequestContext, dump, make_router
from ...http.errors import (
    HTTPError,
    PlainErrorResponse,
    as_http_error,
    unsupported,
)
from ...registry import in_background
from .common import LINES, NDJSON

router = make_router(PlainErrorResponse)
_PROGRESS_SECONDS = 0.25


class OllamaDeleteBody(Body):
    """A request to Ollama's /api/delete."""

    name: str | None = Field(None, description="the older name of model")


class OllamaPullBody(OllamaDeleteBody):
    """A request to Ollama's /api/pull, for a repository of Hugging Face."""

    stream: bool = True
    insecure: bool = Field(False, description="refused: certificates are always checked")


@router.post("/api/pull", responses=LINES)
async def pull(body: OllamaPullBody, ctx: ContextDependency) -> Response:
    name = _name(ctx, body, "--allow-pull", allowed=ctx.server.options.allow_pull)
    if body.insecure:
        raise unsupported("insecure", "Certificates are always checked")
    if body.stream:
        return _ProgressStream(_pull(ctx, name))
    async for _ in _pull(ctx, name):
        pass
    return Json({"status": "success"})


@router.delete("/api/delete")
async def delete(body: OllamaDeleteBody, ctx: ContextDependency) -> Response:
    name = _name(ctx, body, "--allow-delete", allowed=ctx.server.options.allow_delete)
    registry = ctx.server.model_registry
    with _missing_is_404():
        model = await ctx.prepare(lambda: find_cached(name, whole=True))
    for entry in [one for one in registry.entries if one.spec.source == str(model.path)]:
        await registry.unload(entry)
    await ctx.prepare(lambda: remove_model(model))
    registry.refresh()
    return Json({"status": "success"})


def _name(ctx: RequestContext, body: OllamaDeleteBody, flag: str, *, allowed: bool) -> str:
    if not (allowed and ctx.server.model_registry.offers_cache):
        raise HTTPError(
            403, f"This would change the disk. It needs `llamaloom serve {flag}`, with no model."
        )
    fields.report_unread(body.rest)
    if not (name := body.model or body.name):
        raise InputError("model is missing.")
    return name


@contextlib.contextmanager
def _missing_is_404() -> Iterator[None]:
    try:
        yield
    except ModelNotFoundError as error:
        raise HTTPError(404, str(error)) from None


async def _pull(ctx: RequestContext, name: str) -> AsyncIterator[dict[str, Any]]:
    """Yield the progress of a pull. The download ends with the request."""
    progress: dict[str, Any] = {"status": "pulling manifest"}
    left = threading.Event()

    def on_download(file: str, done: int, total: int) -> None:
        nonlocal progress
        if left.is_set():
            raise DownloadError("The client has left.")
        # Clients tell the files apart by it.
        digest = f"sha256:{hashlib.sha256(ascii(file).encode()).hexdigest()}"
        progress = {
            "status": f"pulling {file}",
            "digest": digest,
            "total": total,
            "completed": done,
        }

    async def download() -> None:
        async with ctx.server.pulling:
            if not left.is_set():
                await in_background(lambda: pull_model(name, on_download=on_download))

    # It outlives a client that leaves, so that the next pull waits until this one has stopped.
    task = asyncio.create_task(download())
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    ctx.cleanup.callback(left.set)
    while not task.done():
        yield progress
        await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
    with _missing_is_404():
        task.result()
    ctx.server.model_registry.refresh()
    if "digest" in progress:
        yield progress
    yield {"status": "success"}


async def _lines(events: AsyncIterator[dict[str, Any]]) -> AsyncIterator[bytes]:
    try:
        async for event in events:
            yield dump(event) + b"\n"
    except Exception as error:
        yield dump(as_http_error(error).body("/api/pull")) + b"\n"


class _ProgressStream(StreamingResponse):
    """Starlette's stream, without its watch for a client that leaves: the middleware has that."""

    def __init__(self, events: AsyncIterator[dict[str, Any]]) -> None:
        super().__init__(_lines(events), headers={"X-Accel-Buffering": "no"}, media_type=NDJSON)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)
