"""The chat page's files, what it asks about the server, and the MCP tools that it may use."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from ..http.context import ContextDependency, Json, make_router
from ..http.errors import HTTPError
from . import status


async def _require_page(ctx: ContextDependency) -> None:
    if not ctx.server.options.ui:
        raise HTTPError(404, "This server was started with --no-ui.")


async def _require_key(request: Request, ctx: ContextDependency) -> None:
    """The middleware admits every GET under /page/ with no key, and does not count it."""
    ctx.server.sites.check_origin(request.headers)
    ctx.caller = ctx.server.keys.identify(request.headers)


router = make_router()
router.dependencies.append(Depends(_require_page))
_KEYED = [Depends(_require_key)]
_FOLDER = Path(__file__).parent.with_name("page")
_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "mjs": "text/javascript",
    "svg": "image/svg+xml",
    "woff2": "font/woff2",
    "bcmap": "application/octet-stream",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


class ToolCallBody(BaseModel):
    """A request to call an MCP tool."""

    name: str
    arguments: dict[str, Any] = {}


@router.get("/", include_in_schema=False)
@router.head("/", include_in_schema=False)
async def index(request: Request) -> Response:
    return _file("index.html", request)


@router.get("/page/limits", include_in_schema=False)
async def limits(ctx: ContextDependency) -> Response:
    """The server's limits, so that the page can refuse an image when it is attached."""
    return Json({"max_body": ctx.server.options.max_body << 20})


@router.get("/page/v1/models", include_in_schema=False, dependencies=_KEYED)
async def models(ctx: ContextDependency) -> Response:
    return await status.models(ctx)


@router.get("/page/props", include_in_schema=False, dependencies=_KEYED)
async def props(ctx: ContextDependency, model: str) -> Response:
    """Null for a model that is not loaded, since loading is work that the rate limit must count."""
    if not model or not ctx.server.model_registry.find(model).served:
        return Json(None)
    return await status.props(ctx, model)


@router.get("/page/{name}", include_in_schema=False)
async def page_file(name: str, request: Request) -> Response:
    return _file(name, request)


@router.get("/page/vendor/{path:path}", include_in_schema=False)
async def library_file(path: str, request: Request) -> Response:
    return _file(f"vendor/{path}", request)


@router.get("/page/mcp/tools", include_in_schema=False, dependencies=_KEYED)
@router.get("/mcp/tools")
async def mcp_tools(ctx: ContextDependency) -> Response:
    return Json(await ctx.server.bridge.tools())


@router.post("/mcp/call")
async def mcp_call(body: ToolCallBody, ctx: ContextDependency) -> Response:
    return Json(await ctx.server.bridge.call(body.name, body.arguments))


@functools.cache
def _files() -> dict[str, Path]:
    paths = (path for path in _FOLDER.rglob("*") if path.suffix[1:] in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in paths}


def _file(name: str, request: Request) -> Response:
    if not (path := _files().get(name)):
        raise HTTPError(404, "The page has no such file.")
    content = path.read_bytes()
    headers = {**_HEADERS, "ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    if request.headers.get("if-none-match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, media_type=_TYPES[path.suffix[1:]], headers=headers)
