"""Builds and runs an HTTP request's generations, and sends their results whole or as events."""

import abc
import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from ..api.openai.responses import total_usage
from ..api.params import RequestParams
from ..engine.requests.base import Request, RequestGroup
from ..engine.requests.generation import GenerationRequest
from ..engine.requests.generation_params import Callbacks, Prompt
from ..engine.results import Chunk, Completion, Usage, generating_steps
from ..errors import InputError
from . import fields
from .fields import GenerationBody
from .http.context import Json, RequestContext, dump
from .http.errors import ClientDisconnected, HTTPError, as_http_error
from .line_stop import LineStop
from .served_model import ServedModel

MAX_TOKENS = 1 << 21
MAX_LOGPROB_ENTRIES = 1 << 20
"""The limit for one HTTP request. Each takes about 700 bytes until the response is sent."""
_UNLOADED = "This stream was not being read, and its model had to be unloaded. Try again."
EVENTS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
"""The OpenAPI description of a route that can stream."""
_COMMENT, _SILENCE = object(), object()


class GenerationCall:
    """The generations of one HTTP request. Building them is too slow for the event loop."""

    def __init__(
        self,
        ctx: RequestContext,
        served: ServedModel,
        body: GenerationBody,
        prompts: Sequence[Prompt],
        params: RequestParams,
        *,
        n: int = 1,
        logprobs: int | None = None,
        prompt_logprobs: int | None = None,
    ) -> None:
        self.served, self.body, self.prompts, self.n = served, body, prompts, n
        server, model = ctx.server, served.model
        check_count(ctx, len(prompts) * n)
        if logprobs is None and body.n_probs:
            logprobs = body.n_probs
        if prompt_logprobs is not None:
            check_total(n * (1 + prompt_logprobs) * sum(len(one.tokens) for one in prompts))
        if (wanted := max(body.id_slot, body.slot_id)) >= 0:
            served.slots.check(wanted)
        options = params.sampling.options
        most = fields.effective_max_tokens(served, options)
        if logprobs is not None:
            shifts = options.context_shift and most >= 0
            room = most if shifts else served.context - min(len(one.tokens) for one in prompts)
            asked = options.max_tokens if "max_tokens" in params.given else -1
            each = len(prompts) * n * (1 + logprobs)
            most = _within_logprob_limit(most, room, each, asked=asked)
        params = params.with_options(
            n=n, max_tokens=most, logprobs=logprobs, prompt_logprobs=prompt_logprobs
        )
        self.settings = settings = fields.settings_of(served, params.sampling, body)
        self.slots: dict[int, int] = {}
        """The slot of each answer that has started."""
        slots, caller = self.slots, ctx.caller

        def started(request: GenerationRequest) -> None:  # Using self would make a cycle.
            slots[request.index] = served.slots.take(caller, request, wanted, settings)

        def finished(completion: Completion) -> None:
            served.slots.settle(caller)
            server.metrics.answered(completion)

        callbacks = Callbacks(started=started, finished=finished)
        if body.n_indent or body.t_max_predict_ms > 0:
            if len(prompts) * n > 1:
                raise InputError("n_indent and t_max_predict_ms are for a single answer.")
            stop = LineStop(
                model.tokenizer, indent=body.n_indent, seconds=body.t_max_predict_ms / 1e3
            )
            callbacks = replace(callbacks, piece=stop.piece, should_stop=stop.should_stop)
        params = params.with_sampling(
            callbacks=callbacks,
            progress=body.stream and body.return_progress,
            after_sampling=body.post_sampling_probs,
        )
        self.requests = served.inputs.generations(prompts, params, stream=body.stream)
        if not (server.options.cache_prompt if body.cache_prompt is None else body.cache_prompt):
            for request in self.requests:
                request.uses_prefix_cache = False

    @property
    def completions(self) -> list[Completion]:
        return [request.completion for request in self.requests]

    def usage(self) -> Usage:
        return total_usage(self.requests, self.n)

    def reasoning_tokens(self) -> int:
        """The number of reasoning tokens, counted again from the finished texts."""
        encode = self.served.model.tokenizer.encode
        thought = (one for one in self.completions if one.reasoning_content)
        return sum(min(len(encode(one.reasoning_content)), len(one.tokens)) for one in thought)

    def timings(self, index: int) -> dict[str, Any]:
        """One generation's timings, in llama-server's form."""
        if whole := getattr(self.requests[index], "completion", None):
            usage, timings, steps = whole.usage, whole.timings, generating_steps(whole)
        else:
            usage, timings = self.requests[index].so_far()
            steps = max(0, usage.completion_tokens - 1)
        read = max(0, usage.prompt_tokens - usage.cached_tokens)
        drafts = {"draft_n": usage.drafted_tokens, "draft_n_accepted": usage.accepted_tokens}
        return {
            "cache_n": usage.cached_tokens,
            **(drafts if usage.drafted_tokens else {}),
            **_speed("prompt", read, read, timings.prompt),
            **_speed("predicted", usage.completion_tokens, steps, timings.generation),
        }

    def extras(self, chunk: Chunk) -> dict[str, Any]:
        """What llama-server adds to a part of a stream, on request."""
        extras: dict[str, Any] = {}
        if self.body.timings_per_token:
            extras["timings"] = self.timings(chunk.index)
        if is_progress(chunk):
            request = self.requests[chunk.index]
            usage, timings = request.so_far()
            extras["prompt_progress"] = {
                "total": usage.prompt_tokens,
                "cache": usage.cached_tokens,
                "processed": min(request.computed, usage.prompt_tokens),
                "time_ms": round(1e3 * timings.prompt),
            }
        return extras


def is_progress(chunk: Chunk) -> bool:
    said = chunk.text or chunk.reasoning_content or chunk.tool_calls
    return not (said or chunk.tokens or chunk.completion)


def _speed(name: str, count: int, timed: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_n": count,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / timed if timed else 0.0,
        f"{name}_per_second": timed / seconds if seconds else 0.0,
    }


def check_count(ctx: RequestContext, answers: int) -> None:
    most = ctx.server.options.max_answers
    if not 0 < answers <= most:
        raise InputError(
            f"The request is for {answers} answers. Ask for 1 to {most} (--max-answers)."
        )


def _within_logprob_limit(most: int, room: int, each: int, *, asked: int) -> int:
    """The `max_tokens` of answers that report `each` log-probabilities for every step.

    A request that `asked` for a longer answer is refused, and one with no limit gets this one.
    """
    allowed = MAX_LOGPROB_ENTRIES // each
    if min(room, most if most >= 0 else room) <= allowed:
        return most
    if asked >= 0 or not allowed:
        raise InputError(
            f"The answers could have more than {MAX_LOGPROB_ENTRIES:,} log-probabilities in all. "
            f"Ask for fewer of them, fewer answers, or at most {allowed:,} tokens."
        )
    return allowed


def check_total(results: int) -> None:
    if results > MAX_TOKENS:
        raise InputError("The response would be too large. Send fewer tokens at a time.")


class ResponseFormatter(abc.ABC):
    """Formats completions for one API. An event is JSON, or bytes that are sent as they are."""

    media_type = "text/event-stream"
    """That of a stream."""
    named = False
    """Whether each event's type is also its name."""

    def __init__(self, answers: GenerationCall) -> None:
        self.answers = answers

    @abc.abstractmethod
    def whole(self) -> Any: ...

    @abc.abstractmethod
    def events(self, chunk: Chunk) -> Iterable[Any]: ...

    def last_events(self) -> Iterable[Any]:
        return ()

    def keep_alive(self) -> Iterable[Any]:
        """The events for a stream that has been silent. They add nothing to the answer."""
        return [_COMMENT]

    def failure(self, body: dict[str, Any]) -> Iterable[Any]:
        return [body]

    def frame(self, event: Any) -> bytes:
        """An event as it is sent: by default, a server-sent event."""
        if event is _COMMENT:
            return b":\n\n"
        name = b"event: %s\n" % event["type"].encode() if self.named else b""
        return b"%sdata: %s\n\n" % (name, event if isinstance(event, bytes) else dump(event))


async def answer(
    ctx: RequestContext, body: GenerationBody, prepare: Callable[[ServedModel], ResponseFormatter]
) -> Response:
    return await answer_from(ctx, await ctx.borrow(body.model), body, prepare)


async def answer_from(
    ctx: RequestContext,
    served: ServedModel,
    body: GenerationBody,
    prepare: Callable[[ServedModel], ResponseFormatter],
) -> Response:
    """`answer`, for a model that the request has borrowed already."""
    served.model.require("logits")
    formatter = await ctx.prepare(lambda: prepare(served))
    if body.stream:
        ctx.lease.group = _start(ctx, served, formatter.answers.requests)
        return _EventStream(formatter, ctx.lease.group, ctx.server.options.sse_ping_interval)
    await run(ctx, served, formatter.answers.requests)
    return await asyncio.to_thread(lambda: Json(formatter.whole()))


async def run(ctx: RequestContext, served: ServedModel, requests: Sequence[Request]) -> None:
    async for _ in _start(ctx, served, requests):
        pass


def _start(ctx: RequestContext, served: ServedModel, requests: Sequence[Request]) -> RequestGroup:
    group = served.submit(requests, ctx.caller)
    ctx.cleanup.callback(group.cancel)
    return group


class _EventStream(Response):
    """A formatter's events. The engine runs ahead of a slow reader, and never waits for it."""

    def __init__(self, formatter: ResponseFormatter, group: RequestGroup, interval: float) -> None:
        """A keep-alive follows `interval` seconds of silence, if that is positive."""
        self._formatter, self._group, self._interval = formatter, group, interval
        self._timer: asyncio.TimerHandle | None = None
        self.status_code, self.background, self.media_type = 200, None, formatter.media_type
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        formatter, group, unsent = self._formatter, self._group, bytearray()
        served = formatter.answers.served

        def add(events: Iterable[Any]) -> None:
            for event in events:
                unsent.extend(formatter.frame(event))

        async def flush(*, more: bool) -> None:
            await send({"type": "http.response.body", "body": bytes(unsent), "more_body": more})
            if unsent:
                self._set_timer(again=more)
            unsent.clear()

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        self._set_timer(again=True)
        try:
            async with contextlib.aclosing(group.events(rest=served.rest)) as chunks:
                async for chunk in chunks:
                    add(formatter.keep_alive() if chunk is _SILENCE else formatter.events(chunk))
                    if not group.pending or len(unsent) > 1 << 16:
                        await flush(more=True)
            add(formatter.last_events())
        except ClientDisconnected:
            raise
        except Exception as error:
            unloaded = isinstance(error, InputError) and served.model.loop.closed
            failure = HTTPError(503, _UNLOADED) if unloaded else as_http_error(error)
            add(formatter.failure(failure.body(scope["path"])))
        finally:
            self._set_timer(again=False)
        await flush(more=False)

    def _set_timer(self, *, again: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if again and self._interval > 0:
            loop = asyncio.get_running_loop()
            self._timer = loop.call_later(self._interval, self._group.post, _SILENCE)
