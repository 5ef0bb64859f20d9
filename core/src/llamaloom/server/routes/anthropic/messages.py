"""Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from ....api.params import RequestParams
from ....engine.requests.generation_params import Prompt
from ....engine.results import Chunk
from ....errors import InputError
from ... import prompts
from ...content_blocks import ContentBlock, ContentBlocks, new_id
from ...fields import GenerationBody
from ...generation import EVENTS, GenerationCall, ResponseFormatter, answer
from ...http import notes
from ...http.context import ContextDependency, Items, Json, Objects, RequestContext, make_router
from ...served_model import ServedModel
from .content import Conversation

router = make_router()
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesBody(GenerationBody):
    """A request to Anthropic's Messages API."""

    messages: Objects = Field(examples=[[{"role": "user", "content": "Hello"}]])
    system: str | Objects = ""
    stop_sequences: Items[str] = []
    tools: Objects = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    thinking: dict[str, Any] = {}
    output_config: dict[str, Any] = {}


@router.post("/v1/messages", responses=EVENTS)
async def messages(body: MessagesBody, ctx: ContextDependency, request: Request) -> Response:
    claude_code = request.headers.get("user-agent", "").startswith("claude-cli/")

    def prepare(served: ServedModel) -> ResponseFormatter:
        prompt, params = _translate(ctx, served, body)
        call = GenerationCall(ctx, served, body, [prompt], params)
        return _MessageFormatter(call, claude_code=claude_code)

    return await answer(ctx, body, prepare)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: MessagesBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, working=False)
    prompt, _ = await ctx.prepare(lambda: _translate(ctx, served, body))
    return Json({"input_tokens": len(prompt.tokens)})


def _translate(
    ctx: RequestContext, served: ServedModel, body: MessagesBody
) -> tuple[Prompt, RequestParams]:
    """The prompt and the parameters, by way of a chat completion's messages and fields."""
    chat = Conversation(body.system, body.messages, body.tools)
    given = body.rest | {"tools": chat.tools} | _tool_options(body) | _thinking_options(body)
    if body.stop_sequences:
        given["stop"] = body.stop_sequences
    if form := body.output_config.get("format") or given.pop("output_format", None):
        given["response_format"] = form
    return prompts.read_chat(ctx, served, chat.messages, given)


def _tool_options(body: MessagesBody) -> dict[str, Any]:
    choice: str | dict[str, Any]
    match body.tool_choice:
        case {"type": "auto" | "none" as kind}:
            choice = kind
        case {"type": "any"}:
            choice = "required"
        case {"type": "tool", "name": name}:
            choice = {"name": name}
        case other:
            raise InputError(f"tool_choice is {other!r:.80}. Its type is auto, any, tool or none.")
    parallel = not body.tool_choice.get("disable_parallel_tool_use")
    return {"tool_choice": choice, "parallel_tool_calls": parallel}


def _thinking_options(body: MessagesBody) -> dict[str, Any]:
    configs = [body.output_config, *(message.get("output_config") for message in body.messages)]
    efforts = [one["effort"] for one in configs if isinstance(one, dict) and one.get("effort")]
    options = {"reasoning_effort": efforts[-1] if efforts else None}
    if body.thinking.get("display") == "omitted":  # No signature could stand in for the text.
        notes.ignore(["thinking.display"])
    match body.thinking.get("type"):
        case "enabled":
            budget = body.thinking.get("budget_tokens")
            return options | {"reasoning": True, "reasoning_budget": budget}
        case "disabled":
            return options | {"reasoning": False}
        case None | "adaptive":
            return options
    raise InputError(
        f"thinking is {body.thinking!r:.80}. Its type is enabled, disabled or adaptive."
    )


class _MessageFormatter(ResponseFormatter):
    named = True

    def __init__(self, answers: GenerationCall, *, claude_code: bool) -> None:
        super().__init__(answers)
        self._claude_code = claude_code
        self._blocks, self._begun = ContentBlocks(), False

    def whole(self) -> Any:
        content = [_block(block) for block in ContentBlocks.of(self.answers.completions[0])]
        return self._message() | self._stop() | {"content": content}

    def events(self, chunk: Chunk) -> Iterator[Any]:
        yield from self._begin()
        for change, block, text in self._blocks.changes(chunk):
            if change == "more":
                yield _delta(block, text)
            else:
                event = {"type": f"content_block_{change}", "index": block.index}
                yield event | {"content_block": _block(block)} if change == "start" else event

    def keep_alive(self) -> Iterator[Any]:
        """Anthropic's SDKs hide a ping from their callers, so an open block gets a delta too."""
        yield from self._begin()
        yield {"type": "ping"}
        if block := self._blocks.open:
            yield _delta(block, "")
        elif self._claude_code:
            # It gives up after ten minutes of pings. Other clients may take this for the end.
            unfinished = {"stop_reason": None, "stop_sequence": None}
            yield {"type": "message_delta", "delta": unfinished, "usage": {"output_tokens": 0}}

    def last_events(self) -> Iterator[Any]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def _begin(self) -> Iterator[Any]:
        if not self._begun:
            self._begun, message = True, self._message()
            message["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": message}

    def _message(self) -> dict[str, Any]:
        return {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": self.answers.served.name,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _usage(self) -> dict[str, int]:
        usage = self.answers.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }

    def _stop(self) -> dict[str, Any]:
        [request] = self.answers.requests
        reasons = {"tool_calls": "tool_use", "length": "max_tokens"}
        reason = reasons.get(request.completion.finish_reason, "end_turn")
        usage = request.completion.usage
        filled = usage.prompt_tokens + usage.completion_tokens >= self.answers.served.context
        limited = usage.completion_tokens == self.answers.settings["max_tokens"]
        if reason == "max_tokens" and filled and not limited:
            reason = "model_context_window_exceeded"
        if request.stop_text and request.stop_text in self.answers.settings["stop"]:
            return {"stop_reason": "stop_sequence", "stop_sequence": request.stop_text}
        return {"stop_reason": reason, "stop_sequence": None}


def _block(block: ContentBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if not block.call:
        return {"type": "text", "text": block.text}
    call = block.call
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": block.arguments}


def _delta(block: ContentBlock, text: str) -> dict[str, Any]:
    kind, key = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
