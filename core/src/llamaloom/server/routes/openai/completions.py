"""OpenAI's completions and chat completions."""

import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from fastapi import Response
from pydantic import Field, model_validator

from .... import __version__
from ....api.openai import shapes
from ....api.openai.responses import ChatResponder, Responder, TextResponder, describe_usage
from ....engine.requests.generation import GenerationRequest
from ....engine.results import Chunk, Completion
from ....errors import InputError
from ... import prompts
from ...fields import MAX_LOGPROBS, GenerationBody, read_params
from ...generation import (
    EVENTS,
    GenerationCall,
    ResponseFormatter,
    answer,
    check_count,
    is_progress,
)
from ...http.context import ContextDependency, Items, Json, Objects, make_router
from ...http.errors import unsupported
from ...served_model import ServedModel
from .tools import ChatTools

router = make_router()
_Part = TypeVar("_Part", Chunk, Completion)


class ChatBody(GenerationBody):
    """A request to OpenAI's chat completions."""

    messages: Objects = Field(examples=[[{"role": "user", "content": "Hello"}]])
    n: int = Field(1, gt=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    modalities: Items[str] = ["text"]
    service_tier: str | None = Field(None, description="there is only the default one")


class CompletionBody(GenerationBody):
    """A request to OpenAI's text completions."""

    prompt: str | list[Any] | dict[str, Any] = Field(examples=["Once upon a time"])
    suffix: str = ""
    n: int = Field(1, gt=0)
    best_of: int | None = Field(None, gt=0, description="answers of which the likeliest n are kept")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="before")
    @classmethod
    def _null_starts_a_document(cls, fields: Any) -> Any:
        null = isinstance(fields, dict) and fields.get("prompt", "") is None
        return fields | {"prompt": ""} if null else fields


def _described(shape: Any) -> dict[int | str, dict[str, Any]]:
    return {200: EVENTS[200] | {"model": shape}}


@router.post("/v1/chat/completions", responses=_described(shapes.CreateChatCompletionResponse))
@router.post("/chat/completions", include_in_schema=False)
async def chat_completions(body: ChatBody, ctx: ContextDependency) -> Response:
    if set(body.modalities) - {"text"}:
        raise unsupported("modalities", "Models here write only text")

    def prepare(served: ServedModel) -> ResponseFormatter:
        tools = ChatTools(body.messages, body.rest)
        prompt, params = prompts.read_chat(ctx, served, tools.messages, tools.fields)
        top = (body.top_logprobs or body.n_probs) if body.logprobs or body.top_logprobs else None
        answers = GenerationCall(ctx, served, body, [prompt], params, n=body.n, logprobs=top)
        return _ChatFormatter(answers, body, tools)

    return await answer(ctx, body, prepare)


@router.post("/v1/chat/completions/input_tokens")
@router.post("/chat/completions/input_tokens", include_in_schema=False)
async def count_chat_tokens(body: ChatBody, ctx: ContextDependency) -> Response:
    served = await ctx.borrow(body.model, working=False)

    def count() -> int:
        tools = ChatTools(body.messages, body.rest)
        return len(prompts.read_chat(ctx, served, tools.messages, tools.fields)[0].tokens)

    return Json({"object": "response.input_tokens", "input_tokens": await ctx.prepare(count)})


@router.post("/v1/completions", responses=_described(shapes.CreateCompletionResponse))
async def completions(body: CompletionBody, ctx: ContextDependency) -> Response:
    n = body.best_of or body.n
    if n < body.n or (n > body.n and body.stream):
        raise InputError("best_of cannot be less than n, and a stream cannot wait for the best.")
    if body.suffix and body.echo:
        raise InputError("echo cannot line up with a suffix. Leave one out.")
    given, _ = prompts.split_prompts(body.prompt)
    check_count(ctx, len(given))

    def prepare(served: ServedModel) -> ResponseFormatter:
        asked = [prompts.read_prompt(ctx, served, one) for one in given]
        texts = [prompts.prompt_text(served.model, one, special=False) for one in asked]
        if body.suffix:
            ctx.check_text(served, [body.suffix] * len(asked))
            asked = [prompts.with_suffix(served, one, body.suffix) for one in asked]
        top, echoed = body.logprobs, body.logprobs if body.echo else None
        if top is None and n > body.n:
            top = 0
        params = read_params(served, body.rest)
        answers = GenerationCall(
            ctx, served, body, asked, params, n=n, logprobs=top, prompt_logprobs=echoed
        )
        return _TextFormatter(answers, texts, body)

    return await answer(ctx, body, prepare)


class _OpenAIFormatter(ResponseFormatter):
    """Adds what only the server reports, such as timings, to a `Responder`'s shapes."""

    _responder: Responder
    _empty_choice: ClassVar[dict[str, Any]]
    """The fields of a streamed choice that only reports progress."""

    def __init__(self, answers: GenerationCall) -> None:
        super().__init__(answers)
        self._common: dict[str, Any] = {"system_fingerprint": __version__}
        self._finished: set[int] = set()

    def keep_alive(self) -> Iterator[Any]:
        """An empty part, since some clients time parts and not bytes."""
        requests = self.answers.requests
        index = next((one.index for one in requests if one.index not in self._finished), None)
        if index is not None:
            yield from self._with_extras(self._silent_parts(index), None)

    def _silent_parts(self, index: int) -> list[Any]:
        return [self._responder.chunk({"index": index, "finish_reason": None} | self._empty_choice)]

    def last_events(self) -> Iterator[Any]:
        if self.answers.body.stream_options.include_usage:
            yield self._with_usage(self._responder.chunk())
        yield b"[DONE]"

    def _with_extras(self, parts: Iterable[Any], chunk: Chunk | None) -> Iterator[Any]:
        extras = self._common | (self.answers.extras(chunk) if chunk else {})
        if self.answers.body.stream_options.include_usage:
            extras["usage"] = None
        parts = list(parts)
        if chunk and "prompt_progress" in extras and not parts:
            parts = self._silent_parts(chunk.index)
        for part in parts:
            if (choice := part["choices"][0])["finish_reason"]:
                part["timings"] = self.answers.timings(choice["index"])
                self._finished.add(choice["index"])
            yield extras | part

    def _with_usage(self, response: Any) -> Any:
        counts = self.answers.usage()
        usage = {
            **describe_usage(counts),
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.answers.reasoning_tokens()},
        }
        timings = self.answers.timings(0)
        return response | self._common | {"usage": usage, "timings": timings}


class _ChatFormatter(_OpenAIFormatter):
    _empty_choice: ClassVar = {"delta": {}}

    def __init__(self, answers: GenerationCall, body: ChatBody, tools: ChatTools) -> None:
        super().__init__(answers)
        self._tools = tools
        tokenizer, name = answers.served.model.tokenizer, answers.served.name
        self._functions = old = bool(body.rest.get("functions"))
        self._responder: ChatResponder = ChatResponder(tokenizer, name, functions=old, ids=True)
        self._common |= {} if body.service_tier is None else {"service_tier": "default"}

    def whole(self) -> Any:
        whole = self._responder.whole(self.answers.completions, self.answers.usage())
        for choice in whole["choices"]:
            choice["message"]["refusal"] = None
        return self._with_usage(self._as_asked(whole, "message"))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        parts = (self._as_asked(part, "delta") for part in self._responder.parts(chunk))
        return self._with_extras(parts, chunk)

    def _silent_parts(self, index: int) -> list[Any]:
        """The first part of an answer has its role."""
        opening = list(self._responder.parts(Chunk(index, "", [], None)))
        return opening or super()._silent_parts(index)

    def _as_asked(self, response: Any, key: str) -> Any:
        """A request that has the old `functions` gets a call in the old form alone."""
        for choice in response["choices"]:
            if calls := choice[key].get("tool_calls"):
                choice[key]["tool_calls"] = [self._tools.call(choice["index"], c) for c in calls]
        for choice in response["choices"] if self._functions else ():
            choice[key].pop("tool_calls", None)
            if choice["finish_reason"] == "tool_calls":
                choice["finish_reason"] = "function_call"
        return response


class _TextFormatter(_OpenAIFormatter):
    _empty_choice: ClassVar = {"text": "", "logprobs": None}

    def __init__(self, answers: GenerationCall, texts: list[str], body: CompletionBody) -> None:
        super().__init__(answers)
        tokenizer, name = answers.served.model.tokenizer, answers.served.name
        each = [text for text in texts for _ in range(body.n)]
        self._responder: TextResponder = TextResponder(
            tokenizer, name, prompts=each, echo=body.echo, ids=True
        )
        self._body = body

    def whole(self) -> Any:
        requests, body, made = self.answers.requests, self._body, self.answers.n
        if made > body.n:
            groups = (requests[start : start + made] for start in range(0, len(requests), made))
            requests = [
                request for group in groups for request in sorted(group, key=_mean_nll)[: body.n]
            ]
        ended = [self._with_ending(request.completion, request) for request in requests]
        if made > body.n and body.logprobs is None:
            ended = [replace(one, logprobs=None) for one in ended]
        return self._with_usage(self._responder.whole(ended, self.answers.usage()))

    def events(self, chunk: Chunk) -> Iterator[Any]:
        request = self.answers.requests[chunk.index]
        ended = self._with_ending(chunk, request) if chunk.completion else chunk
        # The prompt is echoed with the first part, and its log-probabilities are not known yet.
        return self._with_extras(
            () if is_progress(chunk) else self._responder.parts(ended, request), chunk
        )

    def _with_ending(self, part: _Part, request: GenerationRequest) -> _Part:
        """Scorers echo a text, ask for one token more, and drop the last entry whatever it is."""
        if self._body.echo and request.ending:
            return replace(part, logprobs=[*(part.logprobs or ()), request.ending])
        return part


def _mean_nll(request: GenerationRequest) -> float:
    """The mean negative log-likelihood of an answer's tokens, with the one that ended it."""
    entries = [*(request.completion.logprobs or ()), *filter(None, [request.ending])]
    return -statistics.fmean(entry.logprob or 0 for entry in entries) if entries else math.inf
