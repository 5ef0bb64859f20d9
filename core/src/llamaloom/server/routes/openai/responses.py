"""The routes of OpenAI's Responses API."""

import functools
import time
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from ....api.params import RequestParams
from ....engine.requests.generation_params import Prompt
from ... import prompts
from ...content_blocks import new_id
from ...fields import MAX_LOGPROBS, GenerationBody
from ...generation import EVENTS, GenerationCall, ResponseFormatter, answer
from ...http import notes
from ...http.context import (
    ContextDependency,
    Items,
    Json,
    Objects,
    RequestContext,
    dump,
    make_router,
)
from ...http.errors import unsupported
from ...response_store import ResponseStore, StoredResponse
from ...served_model import ServedModel
from .response_input import Item, not_stored, read_items, whole_input
from .response_output import ResponsesFormatter
from .tools import Toolset, function_choice

router = make_router()
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = (
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice"),
    *("previous_response_id", "top_logprobs", "truncation"),
)
_LABELS = ("user", "safety_identifier", "prompt_cache_key")
_TOOL_TYPES = ("function", "custom", "namespace", "tool_search")


class ResponsesBody(GenerationBody):
    """A request to OpenAI's Responses API."""

    input: str | Objects = Field([], examples=["Hello"])
    instructions: str | None = None
    previous_response_id: str | None = Field(None, description="a stored response to go on from")
    store: bool = Field(True, description="keep the response in memory, for this API key")
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Objects = Field([], description="functions, custom tools, namespaces and tool_search")
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}
    reasoning: dict[str, Any] = {}
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"


@router.post("/v1/responses", responses=EVENTS)
@router.post("/responses", include_in_schema=False)
async def responses(body: ResponsesBody, ctx: ContextDependency) -> Response:
    store = ctx.server.responses[ctx.caller]
    if body.store and "store" in body.model_fields_set and not store.capacity:
        notes.note("store has no effect: this server stores no responses.")

    def prepare(served: ServedModel) -> ResponseFormatter:
        items = whole_input(store, body.previous_response_id, body.input)
        tools = Toolset(body.tools)
        prompt, params = _translate(ctx, served, body, items, tools)
        top = body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None
        call = GenerationCall(ctx, served, body, [prompt], params, logprobs=top)
        response = _empty_response(body, call, stored=body.store and store.capacity > 0)
        keep = functools.partial(_store, store, dump(items) if response["store"] else b"")
        return ResponsesFormatter(call, response, tools.names, keep)

    return await answer(ctx, body, prepare)


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_input_tokens(body: ResponsesBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, working=False)
    store = ctx.server.responses[ctx.caller]

    def count() -> int:
        items = whole_input(store, body.previous_response_id, body.input)
        return len(_translate(ctx, served, body, items, Toolset(body.tools))[0].tokens)

    return Json({"object": "response.input_tokens", "input_tokens": await ctx.prepare(count)})


@router.get("/v1/responses/{response_id}")
@router.get("/responses/{response_id}", include_in_schema=False)
async def retrieve_response(
    response_id: str, ctx: ContextDependency, stream: bool = False
) -> Response:
    if stream:
        raise unsupported("stream", "A stored response is sent whole")
    store = ctx.server.responses[ctx.caller]
    if not (stored := store.get(response_id)):
        raise not_stored(store, response_id, 404)
    return Response(stored.response, media_type="application/json")


@router.delete("/v1/responses/{response_id}")
@router.delete("/responses/{response_id}", include_in_schema=False)
async def delete_response(response_id: str, ctx: ContextDependency) -> Response:
    store = ctx.server.responses[ctx.caller]
    if not store.delete(response_id):
        raise not_stored(store, response_id, 404)
    return Json({"id": response_id, "object": "response", "deleted": True})


def _store(store: ResponseStore, items: bytes, response: dict[str, Any]) -> dict[str, Any]:
    """Store a response that asks for it. The result's `store` says whether that happened."""
    if not response["store"]:
        return response
    output = {item["id"]: dump(item) for item in response["output"]}
    stored = StoredResponse(dump(response), items, output)
    return response | {"store": store.put(response["id"], stored)}


def _empty_response(body: ResponsesBody, call: GenerationCall, *, stored: bool) -> dict[str, Any]:
    return {
        "id": new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": call.served.name,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "usage": None,
        "store": stored,
        "background": False,
        "completed_at": None,
        "service_tier": "default",
        "tools": [tool for tool in body.tools if tool.get("type") in _TOOL_TYPES],
        "text": {"format": body.text.get("format") or {"type": "text"}},
        "reasoning": {"effort": body.reasoning.get("effort"), "summary": None},
        **{name: call.settings.get(name) for name in ("temperature", "top_p")},
        **{name: getattr(body, name) for name in _ECHOED},
        **{name: body.rest.get(name) for name in _LABELS},
    }


def _options(body: ResponsesBody, tools: Toolset) -> dict[str, Any]:
    if "prompt" in body.rest:
        raise unsupported("prompt", "No prompts are stored, so give instructions and input")
    own = {
        "max_tokens": body.max_output_tokens,
        "tools": list(tools.functions.values()),
        "tool_choice": function_choice(body.tool_choice),
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": body.text.get("format"),
        "reasoning": body.reasoning,
        # These have no effect, and the client is told so.
        **{f"text.{key}": value for key, value in body.text.items() if key != "format"},
        "include": [name for name in body.include if name != _LOGPROBS],
    }
    return body.rest | {name: value for name, value in own.items() if value is not None}


def _translate(
    ctx: RequestContext, served: ServedModel, body: ResponsesBody, items: list[Item], tools: Toolset
) -> tuple[Prompt, RequestParams]:
    """The prompt and the parameters. `truncation` drops the oldest turns."""
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    chat = instructions + read_items(items, tools)
    fields = _options(body, tools)
    if body.truncation == "disabled":
        return prompts.read_chat(ctx, served, chat, fields)
    reserve = body.max_output_tokens or served.context
    return prompts.read_recent_chat(ctx, served, chat, fields, reserve)[:2]
