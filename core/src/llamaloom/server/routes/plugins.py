"""The routes that plugins add. They lie behind the same middleware as the built-in ones."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Request, Response
from starlette.types import Message

from ...errors import LlamaloomError, PluginError, warn
from ...hookspecs import Route
from ...plugins import Plugins
from ..http.context import Json, RequestContext, dump, make_router, parse
from ..http.errors import ClientDisconnected, HTTPError, log
from ..registry import ModelLease

_PATH = re.compile(r"(/[\w-][\w.-]*)+", re.ASCII)
_MODEL_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/v1/rerank", "/completion", "/infill", "/tokenize", "/detokenize", "/apply-template"),
)
"""The routes that a plugin may post to. None of them changes the server's state."""


def load_route(plugins: Plugins, path: str, built_in: Sequence[APIRouter]) -> type[Route]:
    """A plugin's route, if its path is free. Some built-in paths need no API key."""
    route = plugins.routes.load(path)
    patterns = (vars(one)["path_regex"] for router in built_in for one in router.routes)
    if not _PATH.fullmatch(path):
        problem = "its name is not a fixed path, such as /v1/summaries"
    elif path.startswith("/page/") or any(pattern.match(path) for pattern in patterns):
        problem = "the server has that path already"
    elif route.method not in ("GET", "POST"):
        problem = f"its method is {route.method!r}, not GET or POST"
    else:
        return route
    raise plugins.routes.broken(path, PluginError(problem))


def plugin_router(plugins: Plugins, built_in: Sequence[APIRouter]) -> APIRouter:
    """The plugins' routes. One that is broken or clashes is left out, with a warning."""
    router = make_router()
    for path in plugins.routes.names:
        try:
            _add(router, path, load_route(plugins, path, built_in))
        except Exception as error:  # FastAPI may refuse its fields.
            cause = error if isinstance(error, PluginError) else plugins.routes.broken(path, error)
            warn(f"{path} is not served. {cause}")
    return router


def _add(router: APIRouter, path: str, route: type[Route]) -> None:
    async def respond(request: Request, fields: Route) -> Response:
        try:
            return Json(await fields.respond(_RouteContext(request)))
        except (LlamaloomError, ClientDisconnected, MemoryError):
            raise
        except Exception as error:  # Its message may quote the prompt.
            log.error("%s in %s, a plugin's route", type(error).__name__, route.__module__)
            raise HTTPError(
                500, f"The plugin of {path} failed with {type(error).__name__}."
            ) from error

    source = Query() if route.method == "GET" else Body()
    respond.__annotations__["fields"] = Annotated[route, source]
    summary = inspect.cleandoc(route.__doc__ or "")
    router.add_api_route(
        path, respond, methods=[route.method], name=route.__name__, description=summary
    )


class _RouteContext:
    """The `RouteContext` of a request that the middleware has admitted."""

    def __init__(self, request: Request) -> None:
        self._request = request
        admitted: RequestContext = request.scope["context"]
        self._server, self.caller = admitted.server, admitted.caller

    async def post(self, path: str, body: Mapping[str, Any]) -> Any:
        if path not in _MODEL_ROUTES or body.get("stream"):
            raise PluginError(
                f"A plugin's route can post only to {', '.join(_MODEL_ROUTES)}, without `stream`."
            )
        content, answer = dump(body), bytearray()

        async def receive() -> Message:
            return {"type": "http.request", "body": content}

        async def send(message: Message) -> None:
            answer.extend(message.get("body", b""))

        with ExitStack() as cleanup:  # The model is given back after each call.
            context = RequestContext(
                self._server, self.caller, ModelLease(), parse(content), cleanup
            )
            scope = {**self._request.scope, "method": "POST", "path": path, "context": context}
            scope |= {"query_string": b"", "headers": [(b"content-type", b"application/json")]}
            await self._request.app.router(scope, receive, send)
        return json.loads(answer)
