"""Builds the FastAPI application from the routes and the middleware."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from .. import __version__
from ..config.server import ServerOptions
from ..plugins import installed_plugins
from . import fields
from .http.errors import HTTPError
from .http.middleware import RequestMiddleware
from .registry import ModelRegistry
from .routes import cohere, embeddings, extras, page, status, tei
from .routes.anthropic import messages
from .routes.llama_server import adapters, completion, slots, tokens
from .routes.ollama import cache, chat, embed, models
from .routes.openai import completions, responses
from .routes.plugins import plugin_router
from .state import ServerState

_ROUTES = (
    completions,
    responses,
    messages,
    completion,
    chat,
    embed,
    models,
    cache,
    embeddings,
    tei,
    cohere,
    tokens,
    extras,
    slots,
    adapters,
    status,
    page,
)
ROUTERS = [module.router for module in _ROUTES]
_ABSENT = {
    "/v1/responses/": "A stored response can only be retrieved, deleted or continued",
    "/v1/audio/": "Models here read text and images, and write text",
    "/api/create": "Give a model its settings in a TOML file, for --config",
    "/api/copy": "Give a model more names with --alias",
    "/props": "No property can be changed while the server runs",
}
"""Why routes that clients expect are not there."""
_FOR_FLAGS = {"flags", "file_flags", "off", "metavar", "scaled"}


class Server(ServerState):
    """The server's state with its ASGI application, `app`."""

    def __init__(
        self, options: ServerOptions, model_registry: ModelRegistry, *, replica: bool = False
    ) -> None:
        super().__init__(options, model_registry, replica=replica)
        self.app = _Application(
            title="llamaloom",
            version=__version__,
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
        )
        pins = [pin for entry in model_registry.entries for pin in entry.spec.load.plugins]
        for router in *ROUTERS, plugin_router(installed_plugins().pinned(pins), ROUTERS):
            self.app.include_router(router)
        self.app.add_exception_handler(RequestValidationError, _invalid)
        self.app.add_exception_handler(HTTPException, _unrouted)
        self.app.add_middleware(RequestMiddleware, server=self)


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The OpenAPI document, with the plugins' sampler options and the API key schemes."""
        if self.openapi_schema:
            return self.openapi_schema
        document = super().openapi()
        options: dict[str, Any] = {}
        for model in fields.option_models():
            for name, schema in model.model_json_schema()["properties"].items():
                options[name] = {
                    key: value for key, value in schema.items() if key not in _FOR_FLAGS
                }
        for schema in document["components"]["schemas"].values():
            if "cache_prompt" in schema.get("properties", ()):
                schema["properties"] = options | schema["properties"]
        document["components"]["securitySchemes"] = {
            "bearer": {"type": "http", "scheme": "bearer"},
            "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
        }
        document["security"] = [{}, {"bearer": []}, {"key": []}]
        return document


async def _invalid(request: Request, error: Any) -> Response:
    problems: dict[str, str] = {}
    for problem in error.errors()[:10]:
        place = str(problem["loc"][1]) if len(problem["loc"]) > 1 else "The body"
        message = problem["msg"].removeprefix("Value error, The body ").removeprefix("Input ")
        problems.setdefault(place, "is missing" if problem["type"] == "missing" else message)
    said = (f"{place} {m}" if m[0].islower() else f"{place}: {m}" for place, m in problems.items())
    field = next((place for place in problems if place != "The body"), None)
    raise HTTPError(400, "; ".join(said) + ".", param=field)


async def _unrouted(request: Request, error: Any) -> Response:
    why = (why for start, why in _ABSENT.items() if request.scope["path"].startswith(start))
    message = f"{error.detail}. {next(why, '/openapi.json lists the routes')}."
    raise HTTPError(error.status_code, message, headers=error.headers)
