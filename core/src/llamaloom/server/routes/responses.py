"""OpenAI's Responses API. Nothing is stored, so each request brings its whole conversation."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from fastapi import Response
from pydantic import Field

from ...api.responses import describe_tokens
from ...engine.results import Chunk, TokenLogprob
from ...errors import UnsupportedError
from .. import notes, prompts
from ..answering import EVENTS, Answers, Form, answer
from ..blocks import Block, Blocks, new_id
from ..failures import Refusal
from ..fields import MOST_LOGPROBS, Generating
from ..served import Served
from ..wire import Items, Objects, Visiting, make_router

router = make_router()
_LOGPROBS = "message.output_text.logprobs"
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesBody(Generating):
    input: str | Objects = Field(examples=["Hello"])
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: Objects = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}
    reasoning: dict[str, Any] = {}
    include: Items[str] = []
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    metadata: dict[str, Any] = {}
    truncation: str = "disabled"


@router.post("/v1/responses", responses=EVENTS)
@router.post("/responses", include_in_schema=False)
async def responses(body: ResponsesBody, visit: Visiting) -> Response:
    def prepare(served: Served) -> Form:
        given = _options(body)
        _, prompt = prompts.chat_turn(visit, served, _messages(body), given)
        top = body.top_logprobs if body.top_logprobs or _LOGPROBS in body.include else None
        return _Response(Answers(visit, served, body, [prompt], given, logprobs=top), body)

    return await answer(visit, body, prepare)


def _options(body: ResponsesBody) -> dict[str, Any]:
    if "prompt" in body.rest:
        raise UnsupportedError("Stored prompts are not supported. Give instructions and input.")
    tools = []
    for tool in body.tools:
        if tool.get("type") == "function":
            tools.append(tool)
        else:
            notes.note(
                f"Tools of the type {tool.get('type')!r:.40} are not supported, and left out."
            )
    own = {
        "max_tokens": body.max_output_tokens,
        "tools": tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "response_format": body.text.get("format"),
        "reasoning_effort": body.reasoning.get("effort"),
        # These have no effect, and the client is told so.
        "text.verbosity": body.text.get("verbosity"),
        "reasoning.summary": body.reasoning.get("summary"),
        "include": [name for name in body.include if name != _LOGPROBS],
        "truncation": body.truncation != "disabled",
    }
    return body.rest | {name: value for name, value in own.items() if value is not None}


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
                raise UnsupportedError(f"input[{index}] has the type {kind!r:.40}: not supported.")
    return chat


def _thought(parts: Any) -> str:
    parts = parts if isinstance(parts, list) else []
    return "".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))


class _Response(Form):
    named = True

    def __init__(self, answers: Answers, body: ResponsesBody) -> None:
        super().__init__(answers)
        self._blocks, self._numbers = Blocks(), itertools.count()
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
            **{
                name: getattr(body, name)
                for name in ("instructions", "max_output_tokens", "metadata")
            },
            **{
                name: getattr(body, name)
                for name in ("tools", "tool_choice", "parallel_tool_calls")
            },
        }

    def whole(self) -> Any:
        return self._final(Blocks.of(self.answers.completions[0]))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        if not self._begun:
            self._begun = True
            yield self._event("created", response=self._common)
            yield self._event("in_progress", response=self._common)
        for change, block, text in self._blocks.changes(chunk):
            yield from self._changed(change, block, text, chunk)

    def last_events(self) -> Iterator[Any]:
        response = self._final(self._blocks.all)
        yield self._event(response["status"], response=response)

    def failure(self, refusal: Refusal) -> Any:
        error = {"code": "server_error", "message": str(refusal)}
        failed = self._common | {"status": "failed", "error": error}
        return self._event("failed", response=failed) | {"error": refusal.body["error"]}

    def _changed(self, change: str, block: Block, text: str, chunk: Chunk) -> Iterator[Any]:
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
            yield self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _item(self, block: Block, change: str) -> dict[str, Any]:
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

    def _part(self, block: Block, change: str) -> dict[str, Any]:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        whole = getattr(self.answers.jobs[0], "completion", None)
        logprobs = self._logprobs(whole.logprobs if whole and change == "stop" else None)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, entries: list[TokenLogprob] | None) -> list[Any]:
        return describe_tokens(self.answers.served.model.tokenizer, entries or (), ids=False)

    def _final(self, blocks: list[Block]) -> dict[str, Any]:
        [whole], (asked, cached, said) = self.answers.completions, self.answers.counts()
        cut = whole.finish_reason == "length"
        output = [self._item(block, "stop") for block in blocks]
        output[-1]["status"] = status = "incomplete" if cut else "completed"
        thought = len(self.answers.served.model.tokenizer.encode(whole.reasoning_content))
        return self._common | {
            "status": status,
            "completed_at": int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            "usage": {
                "input_tokens": asked,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": said,
                "output_tokens_details": {"reasoning_tokens": min(thought, said)},
                "total_tokens": asked + said,
            },
        }
