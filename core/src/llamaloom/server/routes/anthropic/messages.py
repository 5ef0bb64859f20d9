"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from pydantic import Field

from ....api.params import RequestParams
from ....engine.requests.generation import Prompt
from ....engine.results import Chunk
from ....errors import InputError, UnsupportedError
from ... import prompts
from ...content_blocks import ContentBlock, ContentBlocks, new_id
from ...fields import GenerationBody
from ...generation import EVENTS, GenerationCall, ResponseFormatter, answer
from ...http import notes
from ...http.context import ContextDependency, Items, Json, Objects, RequestContext, make_router
from ...served_model import ServedModel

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
async def messages(body: MessagesBody, ctx: ContextDependency) -> Response:
    def prepare(served: ServedModel) -> ResponseFormatter:
        prompt, params = _translate(ctx, served, body)
        return _MessageFormatter(GenerationCall(ctx, served, body, [prompt], params))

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
    given = body.rest | _tool_options(body) | _thinking_options(body)
    if body.stop_sequences:
        given["stop"] = body.stop_sequences
    if form := body.output_config.get("format") or given.pop("output_format", None):
        given["response_format"] = form
    chat = [{"role": "system", "content": _text(body.system, "system")}] if body.system else []
    for index, message in enumerate(body.messages):
        chat += _turns(message, f"messages[{index}]")
    return prompts.read_chat(ctx, served, chat, given)


def _tool_options(body: MessagesBody) -> dict[str, Any]:
    tools = []
    for tool in body.tools:
        if tool.get("type") in (None, "custom"):
            function = {key: tool[key] for key in ("name", "description", "strict") if key in tool}
            tools.append(function | {"parameters": tool.get("input_schema")})
        else:
            notes.note(f"Tools of the type {tool['type']!r:.40} are not supported, and left out.")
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
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}


def _thinking_options(body: MessagesBody) -> dict[str, Any]:
    options = {"reasoning_effort": body.output_config.get("effort")}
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


def _turns(message: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """The results of tools are messages of their own, which go first."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, list):
        return [{"role": role, "content": _text(content, where)}]
    results, calls, thoughts, texts = [], [], [], []
    for block in content:
        match block:
            case {"type": "tool_result"}:
                text = _content(block.get("content") or "", where)
                if block.get("is_error"):
                    text = f"Error: {text}" if isinstance(text, str) else ["Error:", *text]
                results.append(
                    {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
                )
            case {"type": "tool_use"}:
                call = {key: block.get(key) for key in ("id", "name")}
                calls.append(call | {"arguments": block.get("input")})
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:
                pass  # Only Anthropic can read it.
            case _:
                texts.append(block)
    own = {"role": role, "content": _content(texts, where), "tool_calls": calls}
    own["reasoning_content"] = "".join(thoughts) or None
    return [*results, own] if texts or calls or thoughts or not results else results


def _content(content: Any, where: str) -> Any:
    """A text, or parts if some are images."""
    blocks = content if isinstance(content, list) else []
    images = [isinstance(block, dict) and block.get("type") == "image" for block in blocks]
    if not any(images):
        return _text(content, where)
    return [
        one if image else _text([one], where) for one, image in zip(blocks, images, strict=True)
    ]


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise UnsupportedError(
                    f"{where} has a block of the type {kind!r:.40}: not supported. Send its text."
                )
            case _:
                raise InputError(f"{where} has the content {block!r:.80}. Give a text or blocks.")
    return "\n".join(texts)


class _MessageFormatter(ResponseFormatter):
    named = True

    def __init__(self, answers: GenerationCall) -> None:
        super().__init__(answers)
        self._blocks, self._begun = ContentBlocks(), False

    def whole(self) -> Any:
        content = [_block(block) for block in ContentBlocks.of(self.answers.completions[0])]
        return self._message() | self._stop() | {"content": content}

    def events(self, chunk: Chunk) -> Iterator[Any]:
        if not self._begun:
            self._begun, message = True, self._message()
            message["usage"]["output_tokens"] = 0
            yield {"type": "message_start", "message": message}
        for change, block, text in self._blocks.changes(chunk):
            event: dict[str, Any] = {"type": f"content_block_{change}", "index": block.index}
            if change == "start":
                event["content_block"] = _block(block)
            elif change == "more":
                kind, key = _DELTAS[block.kind]
                event |= {"type": "content_block_delta", "delta": {"type": kind, key: text}}
            yield event

    def last_events(self) -> Iterator[Any]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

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
        if request.stop_text and request.stop_text in self.answers.settings["stop"]:
            return {"stop_reason": "stop_sequence", "stop_sequence": request.stop_text}
        return {"stop_reason": reason, "stop_sequence": None}


def _block(block: ContentBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if not block.call:
        return {"type": "text", "text": block.text}
    try:
        arguments = json.loads(block.text)
    except (ValueError, RecursionError):  # It has only begun, or was cut off.
        arguments = {}
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
