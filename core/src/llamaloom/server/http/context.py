"""A request's context, and the parsing and writing of JSON bodies."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

import pydantic_core
from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ...api.capabilities import Capability
from ...errors import InputError
from ..contents import check_text, has_images
from ..registry import ModelLease
from ..served_model import ServedModel
from ..state import ServerState
from .errors import ErrorResponse

MAX_DEPTH, MAX_OBJECTS = 64, 4096
_MAX_BRACKETS, _MAX_FIELDS = 1 << 18, 256
_T = TypeVar("_T")
# Bodies are checked on the event loop, which must not list a million mistakes.
Items = Annotated[list[_T], Field(fail_fast=True)]
Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=MAX_OBJECTS)]


def parse(body: bytes) -> Any:
    if (brackets := body.count(b"[") + body.count(b"{")) > _MAX_BRACKETS:
        raise InputError(f"The body has more than {_MAX_BRACKETS:,} opening brackets.")
    try:
        value = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        if "recursion" not in str(error):
            raise InputError(f"The body is not JSON in UTF-8: {error}.") from None
    else:
        level = [value] if brackets > MAX_DEPTH else []
        for _ in range(MAX_DEPTH):
            lists = (one.values() if isinstance(one, dict) else one for one in level if _nests(one))
            level = [item for items in lists for item in items if _nests(item)]
        if not level:
            return value
    raise InputError(f"The body is nested more than {MAX_DEPTH} deep.")


def _nests(value: object) -> bool:
    return isinstance(value, list | dict)


def dump(value: Any) -> bytes:
    try:
        return pydantic_core.to_json(value, inf_nan_mode="null")
    except pydantic_core.PydanticSerializationError:  # A path or a token that is not UTF-8.
        return json.dumps(value).encode()


class Json(JSONResponse):
    """A JSON response, serialized by pydantic."""

    def render(self, content: Any) -> bytes:
        return dump(content)


class Body(BaseModel):
    """A JSON request body. A null field has its default, and undeclared fields are in `rest`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("The body should be a JSON object")
        if len(fields) > _MAX_FIELDS:
            raise ValueError(f"The body has more than {_MAX_FIELDS} fields")
        return {name: value for name, value in fields.items() if value is not None}

    @property
    def rest(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


@dataclass
class RequestContext:
    """The state of one HTTP request that the middleware has admitted."""

    server: ServerState
    caller: str
    """The digest of the API key, or empty."""
    lease: ModelLease
    json: Any = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Callbacks that run when the response has been sent, or the client has left."""

    async def borrow(
        self, name: str | None, *, working: bool = True, needs: Capability = "generate"
    ) -> ServedModel:
        """A model that stays loaded for this request. Only `working` requests count as queued."""
        model_registry = self.server.model_registry
        if not name and len(model_registry.entries) > 1:
            if needs == "generate" and await self.prepare(lambda: has_images(self.json)):
                needs = "vision"
            name = await model_registry.name_for(needs)
        return await model_registry.borrow(
            name, self.lease, self.cleanup, self.caller if working else None
        )

    def check_text(self, served: ServedModel, value: Any) -> None:
        """Refuse one prompt, as any JSON, if it is too long to be worth tokenizing."""
        check_text(value, limit=self.server.options.max_text, context=served.context)

    async def prepare(self, work: Callable[[], _T]) -> _T:
        """Run `work` on a thread. A key gets only a share of the threads, even if clients leave."""
        turns = self.server.turns[self.caller]
        await turns.acquire()
        task = asyncio.ensure_future(asyncio.to_thread(work))
        task.add_done_callback(lambda _: turns.release())
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # If none waits.
        return await asyncio.shield(task)


async def _context_of(request: Request) -> RequestContext:
    ctx: RequestContext = request.scope["context"]
    return ctx


ContextDependency = Annotated[RequestContext, Depends(_context_of)]


class _ParsedRequest(Request):
    async def json(self) -> Any:
        return self.scope["context"].json


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_parsed(request: Request) -> Response:
            return await handle(_ParsedRequest(request.scope, request.receive))

        return handle_parsed


def make_router(error: type[BaseModel] = ErrorResponse) -> APIRouter:
    failure: dict[str, Any] = {"model": error, "description": "Refused"}
    return APIRouter(
        route_class=_Route, default_response_class=Json, responses={"4XX": failure, 503: failure}
    )
