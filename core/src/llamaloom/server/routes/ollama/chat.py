"""Ollama's /api/chat and /api/generate."""

import abc
import contextlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fastapi import Response

from ....api.openai.responses import describe_tokens
from ....api.params import RequestParams
from ....engine.requests.generation_params import Prompt
from ....engine.results import Chunk, Completion, ToolCall
from ...fields import GenerationBody
from ...generation import GenerationCall, ResponseFormatter, answer_from
from ...http import notes
from ...http.context import ContextDependency, Json, RequestContext, dump, make_router
from ...http.errors import PlainErrorResponse
from ...served_model import ServedModel
from .common import LINES, NDJSON, borrow, nanoseconds, tagged, timestamp
from .inputs import (
    OllamaChatBody,
    OllamaGenerateBody,
    OllamaGenerationBody,
    read_chat,
    read_generate,
)

router = make_router(PlainErrorResponse)


@router.post("/api/chat", responses=LINES)
async def chat(body: OllamaChatBody, ctx: ContextDependency) -> Response:
    if not body.messages:
        return await _load_or_unload(ctx, body, _ChatFormatter)
    return await _answer(ctx, body, _ChatFormatter, lambda served: read_chat(ctx, served, body))


@router.post("/api/generate", responses=LINES)
async def generate(body: OllamaGenerateBody, ctx: ContextDependency) -> Response:
    if not (body.prompt or body.images or body.suffix):
        return await _load_or_unload(ctx, body, _TextFormatter)
    return await _answer(ctx, body, _TextFormatter, lambda served: read_generate(ctx, served, body))


async def _answer(
    ctx: RequestContext,
    body: OllamaGenerationBody,
    formatter: type["_OllamaFormatter"],
    read: Callable[[ServedModel], tuple[Prompt, RequestParams]],
) -> Response:
    started, common = time.perf_counter(), GenerationBody(model=body.model, stream=body.stream)
    served = await borrow(ctx, body)
    loading = time.perf_counter() - started

    def prepare(served: ServedModel) -> ResponseFormatter:
        prompt, params = read(served)
        top = body.top_logprobs if body.logprobs or body.top_logprobs else None
        call = GenerationCall(ctx, served, common, [prompt], params, logprobs=top)
        return formatter(call, started, loading)

    return await answer_from(ctx, served, common, prepare)


async def _load_or_unload(
    ctx: RequestContext, body: OllamaGenerationBody, formatter: type["_OllamaFormatter"]
) -> Response:
    registry = ctx.server.model_registry
    if body.keep_alive == 0 and not ctx.server.replica:
        await registry.unload(entry := registry.find(body.model))
        name, reason = entry.spec.name, "unload"
    else:
        name, reason = (await borrow(ctx, body, working=False)).name, "load"
    notes.ignore([*body.rest, *body.options])
    return Json(formatter.part(name) | {"done": True, "done_reason": reason})


class _OllamaFormatter(ResponseFormatter):
    """Ollama's responses. A stream has one JSON object on each line, and only the last is done."""

    media_type = NDJSON

    def __init__(self, answers: GenerationCall, started: float, loading: float) -> None:
        super().__init__(answers)
        self._name, self._started, self._loading = answers.served.name, started, loading

    @staticmethod
    @abc.abstractmethod
    def _content(text: str, thinking: dict[str, str], calls: Sequence[Any]) -> dict[str, Any]: ...

    @classmethod
    def part(
        cls, name: str, text: str = "", reasoning: str = "", calls: Sequence[Any] = ()
    ) -> dict[str, Any]:
        content = cls._content(text, {"thinking": reasoning} if reasoning else {}, calls)
        return {"model": tagged(name), "created_at": timestamp(), **content, "done": False}

    def whole(self) -> Any:
        [completion] = self.answers.completions
        return self._said(completion, _whole_calls(completion.tool_calls)) | self._ending()

    def events(self, chunk: Chunk) -> Iterator[Any]:
        """A tool call is sent in one piece, once the answer has ended."""
        calls = _whole_calls(chunk.completion.tool_calls) if chunk.completion else []
        if chunk.text or chunk.reasoning_content or chunk.logprobs or calls:
            yield self._said(chunk, calls)

    def last_events(self) -> Iterator[Any]:
        yield self.part(self._name) | self._ending()

    def keep_alive(self) -> Iterator[Any]:
        yield self.part(self._name)

    def frame(self, event: Any) -> bytes:
        return dump(event) + b"\n"

    def _said(self, said: Chunk | Completion, calls: Sequence[Any]) -> dict[str, Any]:
        part = self.part(self._name, said.text, said.reasoning_content, calls)
        if said.logprobs:
            tokenizer = self.answers.served.model.tokenizer
            part["logprobs"] = describe_tokens(tokenizer, said.logprobs, ids=False)
        return part

    def _ending(self) -> dict[str, Any]:
        [completion] = self.answers.completions
        usage, timings = completion.usage, completion.timings
        return {
            "done": True,
            "done_reason": "length" if completion.finish_reason == "length" else "stop",
            "total_duration": nanoseconds(time.perf_counter() - self._started),
            "load_duration": nanoseconds(self._loading),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(timings.prompt),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(timings.generation),
        }


class _ChatFormatter(_OllamaFormatter):
    @staticmethod
    def _content(text: str, thinking: dict[str, str], calls: Sequence[Any]) -> dict[str, Any]:
        called = {"tool_calls": calls} if calls else {}
        return {"message": {"role": "assistant", "content": text, **thinking, **called}}


class _TextFormatter(_OllamaFormatter):
    @staticmethod
    def _content(text: str, thinking: dict[str, str], calls: Sequence[Any]) -> dict[str, Any]:
        return {"response": text, **thinking}


def _whole_calls(calls: Sequence[ToolCall]) -> list[dict[str, Any]]:
    """The calls with parsed arguments. One that was cut off is left out, as clients run them."""
    whole = []
    for call in calls:
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(call.arguments)
            function = {"index": call.index, "name": call.name, "arguments": arguments}
            whole.append({"id": call.id, "function": function})
    return whole
