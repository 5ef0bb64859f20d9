"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import bisect
import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

from fastapi import Response
from pydantic import Field

from ....api.openai.responses import describe_tokens
from ....api.params import RequestParams
from ....engine.requests.generation import Prompt
from ....engine.results import Chunk, Completion, TokenLogprob
from ....errors import ContextOverflowError, UnsupportedError
from ... import prompts
from ...content_blocks import ContentBlock, ContentBlocks, new_id
from ...fields import MAX_LOGPROBS, GenerationBody
from ...generation import EVENTS, GenerationCall, ResponseFormatter, answer
from ...http import notes
from ...http.context import ContextDependency, Items, Json, Objects, RequestContext, make_router
from ...http.errors import unsupported
from ...served_model import ServedModel

router = make_router()
_LOGPROBS = "message.output_text.logprobs"
_ECHOED = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice")
_LABELS = ("user", "safety_identifier", "prompt_cache_key")
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesBody(GenerationBody):
    """A request to OpenAI's Responses API."""

    input: str | Objects = Field([], examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Objects = []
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
    def prepare(served: ServedModel) -> ResponseFormatter:
        prompt, params = _translate(ctx, served, body)
        top = body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None
        return _ResponsesFormatter(
            GenerationCall(ctx, served, body, [prompt], params, logprobs=top), body
        )

    return await answer(ctx, body, prepare)


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_input_tokens(body: ResponsesBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, working=False)
    prompt, _ = await ctx.prepare(lambda: _translate(ctx, served, body))
    return Json({"object": "response.input_tokens", "input_tokens": len(prompt.tokens)})


def _functions(body: ResponsesBody) -> list[dict[str, Any]]:
    return [tool for tool in body.tools if tool.get("type") == "function"]


def _options(body: ResponsesBody) -> dict[str, Any]:
    if "prompt" in body.rest:
        raise unsupported("prompt", "Nothing is stored, so give instructions and input")
    for kind in (tool.get("type") for tool in body.tools if tool.get("type") != "function"):
        notes.note(f"Tools of the type {kind!r:.40} are not supported, and left out.")
    own = {
        "max_tokens": body.max_output_tokens,
        "tools": _functions(body),
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": body.text.get("format"),
        "reasoning_effort": body.reasoning.get("effort"),
        # These have no effect, and the client is told so.
        **{f"text.{key}": value for key, value in body.text.items() if key != "format"},
        **{f"reasoning.{key}": value for key, value in body.reasoning.items() if key != "effort"},
        "include": [name for name in body.include if name != _LOGPROBS],
    }
    return body.rest | {name: value for name, value in own.items() if value is not None}


def _translate(
    ctx: RequestContext, served: ServedModel, body: ResponsesBody
) -> tuple[Prompt, RequestParams]:
    """The prompt and the parameters. `truncation` drops the oldest turns, but never the last.

    They make room for the answer too, up to a quarter of the context.
    """
    chat, fields = _messages(body), _options(body)
    starts = [index for index, message in enumerate(chat) if message["role"] == "user"]
    if body.truncation == "disabled" or len(starts) < 2:
        return prompts.read_chat(ctx, served, chat, fields)
    room = served.context - min(body.max_output_tokens or served.context, served.context // 4)

    def since(start: int) -> tuple[Prompt, RequestParams]:
        kept = [one for one in chat[:start] if one["role"] in ("system", "developer")]
        messages = chat if start == starts[0] else kept + chat[start:]
        return prompts.read_chat(ctx, served, messages, fields)

    def fits(start: int) -> bool:
        try:
            return len(since(start)[0].tokens) <= room
        except ContextOverflowError:
            return False

    return since(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _messages(body: ResponsesBody) -> list[dict[str, Any]]:
    """The items that the model made in one turn become one message."""
    chat: list[dict[str, Any]] = []
    if body.instructions:
        chat.append({"role": "system", "content": body.instructions})

    def reply() -> dict[str, Any]:
        if not (chat and chat[-1]["role"] == "assistant"):
            chat.append({"role": "assistant", "content": ""})
        return chat[-1]

    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    for index, item in enumerate(items):
        match item.get("type", "message"):
            case "message" if item.get("role") == "assistant" and chat and not chat[-1]["content"]:
                reply()["content"] = item.get("content")
            case "message":
                chat.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                call = {key: item.get(key) for key in ("name", "arguments")}
                reply().setdefault("tool_calls", []).append(call | {"id": item.get("call_id")})
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                chat.append({"role": "tool"} | result)
            case "reasoning":
                if thought := _thought(item.get("content")) or _thought(item.get("summary")):
                    reply()["reasoning_content"] = thought
            case kind:
                raise UnsupportedError(
                    f"input[{index}] has the type {kind!r:.40}: not supported. Nothing is stored "
                    "and only functions are called, so send messages, calls and their outputs."
                )
    return chat


def _thought(parts: Any) -> str:
    parts = parts if isinstance(parts, list) else []
    return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))


def _status(whole: Completion) -> str:
    return "incomplete" if whole.finish_reason == "length" else "completed"


class _ResponsesFormatter(ResponseFormatter):
    named = True

    def __init__(self, answers: GenerationCall, body: ResponsesBody) -> None:
        super().__init__(answers)
        self._blocks, self._numbers = ContentBlocks(), itertools.count()
        self._begun = False
        self._common = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": answers.served.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": answers.settings.get("temperature"),
            "top_p": answers.settings.get("top_p"),
            "background": False,
            "completed_at": None,
            "previous_response_id": None,
            "service_tier": "default",
            "tools": _functions(body),
            "text": {"format": body.text.get("format") or {"type": "text"}},
            "reasoning": {"effort": body.reasoning.get("effort"), "summary": None},
            "top_logprobs": body.top_logprobs,
            "truncation": body.truncation,
            **{name: getattr(body, name) for name in _ECHOED},
            **{name: body.rest.get(name) for name in _LABELS},
        }

    def whole(self) -> Any:
        return self._final(ContentBlocks.of(self.answers.completions[0]))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        if not self._begun:
            self._begun = True
            yield self._event("created", response=self._common)
            yield self._event("in_progress", response=self._common)
        for change, block, text in self._blocks.changes(chunk):
            yield from self._changed(change, block, text, chunk)

    def last_events(self) -> Iterator[Any]:
        response = self._final(self._blocks.all)
        yield self._event(response["status"], response=response, timings=self.answers.timings(0))

    def failure(self, body: dict[str, Any]) -> Any:
        error = {"code": "server_error", "message": body["error"]["message"]}
        failed = self._common | {"status": "failed", "error": error}
        return self._event("failed", response=failed) | {"error": body["error"]}

    def _changed(self, change: str, block: ContentBlock, text: str, chunk: Chunk) -> Iterator[Any]:
        item, name = self._item(block, change), _EVENTS[block.kind]
        at: dict[str, Any] = {"item_id": item["id"], "output_index": block.index}
        if not block.call:
            at["content_index"] = 0
        if change == "start":
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not block.call:
                yield self._event("content_part.added", **at, part=self._part(block, change))
        elif change == "more":
            more = {"logprobs": self._logprobs(chunk.logprobs)} if block.kind == "text" else {}
            yield self._event(f"{name}.delta", **at, delta=text, **more)
        else:
            if block.call:
                yield self._event(f"{name}.done", **at, name=block.call.name, arguments=block.text)
            else:
                part = item["content"][0]
                whole = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._event(f"{name}.done", **at, **whole)
                yield self._event("content_part.done", **at, part=part)
            if chunk.completion and block.last:
                item["status"] = _status(chunk.completion)
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: ContentBlock, change: str) -> dict[str, Any]:
        status = "completed" if change == "stop" else "in_progress"
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", "id": f"fc_{block.id}", "status": status, **call}
        item = {
            "status": status,
            "content": [self._part(block, change)] if change == "stop" else [],
        }
        if block.kind == "reasoning":
            return {"type": "reasoning", "id": f"rs_{block.id}", "summary": [], **item}
        return {"type": "message", "id": f"msg_{block.id}", "role": "assistant", **item}

    def _part(self, block: ContentBlock, change: str) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        whole = getattr(self.answers.requests[0], "completion", None)
        logprobs = self._logprobs(whole.logprobs if whole and change == "stop" else None)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, entries: list[TokenLogprob] | None) -> list[Any]:
        return describe_tokens(self.answers.served.model.tokenizer, entries or (), ids=False)

    def _final(self, blocks: list[ContentBlock]) -> dict[str, Any]:
        [whole], usage = self.answers.completions, self.answers.usage()
        output = [self._item(block, "stop") for block in blocks]
        output[-1]["status"] = status = _status(whole)
        cut = status == "incomplete"
        return self._common | {
            "status": status,
            "completed_at": None if cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.answers.reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
