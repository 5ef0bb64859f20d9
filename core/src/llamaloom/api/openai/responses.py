"""Results in the shapes of OpenAI's responses, for both `Llama` and the server."""

import base64
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ...engine.requests.base import Floats, Request
from ...engine.requests.generation import GenerationRequest
from ...engine.results import Chunk, Completion, TokenLogprob, Usage
from ...hookspecs import Tokenizer
from . import shapes


class Responder:
    """Builds the responses to one call, which share an id."""

    prefix: str
    kind: str
    chunk_kind: str

    def __init__(self, tokenizer: Tokenizer, model: str, ids: bool) -> None:
        """With `ids`, log-probabilities also have what llama-server adds."""
        self._tokenizer, self._ids = tokenizer, ids
        self._common: Any = {
            "id": f"{self.prefix}-{os.urandom(16).hex()}",
            "created": int(time.time()),
            "model": model,
        }

    def chunk(self, *choices: Any) -> Any:
        return {**self._common, "object": self.chunk_kind, "choices": list(choices)}

    def _whole(self, choices: list[Any], usage: Usage) -> Any:
        return self.chunk(*choices) | {"object": self.kind, "usage": describe_usage(usage)}


def total_usage(requests: Sequence[GenerationRequest], n: int) -> Usage:
    """The token counts so far of a call with `n` requests for each prompt, which counts once."""
    usages = [request.so_far()[0] for request in requests]
    return Usage(
        sum(usage.prompt_tokens for usage in usages[::n]),
        sum(usage.cached_tokens for usage in usages[::n]),
        sum(usage.completion_tokens for usage in usages),
    )


def describe_usage(usage: Usage) -> shapes.CompletionUsage:
    prompt, output = usage.prompt_tokens, usage.completion_tokens
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def embedding_usage(requests: Sequence[Request]) -> shapes.EmbeddingUsage:
    tokens = sum(len(request.tokens) for request in requests)
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def encode_vector(vector: Floats, encoding_format: str) -> Any:
    if encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()


def embedding_list(vectors: Iterable[Floats], encoding_format: str = "float", **fields: Any) -> Any:
    """An embedding response. `fields` are its model and its usage."""
    data = [
        {"object": "embedding", "index": index, "embedding": encode_vector(one, encoding_format)}
        for index, one in enumerate(vectors)
    ]
    return {"object": "list", "data": data, **fields}


def spell(tokenizer: Tokenizer, token: int) -> str:
    """Part of a character is spelled as OpenAI does, so that no two look alike."""
    piece = tokenizer.piece(token, special=True)
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def describe_tokens(
    tokenizer: Tokenizer, entries: Iterable[TokenLogprob], *, ids: bool
) -> list[Any]:
    """Tokens' log-probabilities in a chat completion's form. llama-server adds the `ids`."""

    def described(token: int, logprob: float | None) -> dict[str, Any]:
        data = list(tokenizer.piece(token, special=True))
        entry = {"token": spell(tokenizer, token), "logprob": logprob, "bytes": data}
        return {"id": token} | entry if ids else entry

    return [
        described(entry.token, entry.logprob)
        | {"token": entry.text, "top_logprobs": [described(*other) for other in entry.top]}
        for entry in entries
    ]


class TextResponder(Responder):
    """Builds text completion responses. Offsets count from the prompt's start, echoed or not."""

    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: str,
        *,
        prompts: Sequence[str],
        echo: bool,
        ids: bool = False,
    ) -> None:
        """There is one of `prompts` for each answer."""
        super().__init__(tokenizer, model, ids)
        self._prompts, self._echo = prompts, echo
        self._begun: set[int] = set()

    def whole(self, answers: Sequence[Completion], usage: Usage) -> Any:
        choices = [
            shapes.CompletionChoice(
                text=(self._prompts[index] if self._echo else "") + answer.text,
                index=index,
                logprobs=self._logprobs(index, answer.prompt_logprobs, answer.logprobs),
                finish_reason=answer.finish_reason,
            )
            for index, answer in enumerate(answers)
        ]
        return self._whole(choices, usage)

    def parts(
        self, chunk: Chunk, request: GenerationRequest
    ) -> Iterator[shapes.CreateCompletionResponse]:
        def part(text: str, logprobs: Any, finish: str | None = None) -> Any:
            choice = {"text": text, "index": index, "logprobs": logprobs, "finish_reason": finish}
            return self.chunk(choice)

        if (index := chunk.index) not in self._begun:
            self._begun.add(index)
            text = self._prompts[index] if self._echo else ""
            if (echoed := request.prompt_logprobs()) or text:
                yield part(text, self._logprobs(index, echoed, None))
        if chunk.text or chunk.logprobs:
            yield part(chunk.text, self._logprobs(index, None, chunk.logprobs))
        if chunk.completion:
            yield part("", None, chunk.completion.finish_reason)

    def _logprobs(
        self, index: int, prompt: list[TokenLogprob] | None, answer: list[TokenLogprob] | None
    ) -> Any:
        if prompt is None and answer is None:
            return None
        prompt, answer, start = prompt or [], answer or [], len(self._prompts[index])
        classic = shapes.CompletionLogprobs(
            tokens=[entry.text for entry in prompt + answer],
            text_offset=[e.offset for e in prompt] + [start + e.offset for e in answer],
            token_logprobs=[entry.logprob for entry in prompt + answer],
            top_logprobs=[self._top(entry) for entry in prompt + answer],
        )
        if self._ids:
            return {**classic, "content": describe_tokens(self._tokenizer, answer, ids=True)}
        return classic

    def _top(self, entry: TokenLogprob) -> dict[str, float] | None:
        """The likeliest tokens, and the one that was taken."""
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in entry.top:
            top.setdefault(
                entry.text if token == entry.token else spell(self._tokenizer, token), logprob
            )
        top.setdefault(entry.text, entry.logprob)
        return top


class ChatResponder(Responder):
    """Builds chat completion responses. With `functions`, a tool call is also a function_call."""

    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, tokenizer: Tokenizer, model: str, *, functions: bool = False, ids: bool = False
    ) -> None:
        super().__init__(tokenizer, model, ids)
        self._functions = functions
        self._calls: dict[int, int] = {}  # How many each answer has begun.

    def whole(self, answers: Sequence[Completion], usage: Usage) -> Any:
        choices = [
            shapes.ChatCompletionResponseChoice(
                index=index,
                message=self._with_old_form(answer.message),
                logprobs=self._logprobs(answer.logprobs),
                finish_reason=answer.finish_reason,
            )
            for index, answer in enumerate(answers)
        ]
        return self._whole(choices, usage)

    def parts(self, chunk: Chunk) -> Iterator[shapes.CreateChatCompletionStreamResponse]:
        def part(delta: Any, logprobs: Any = None, finish: str | None = None) -> Any:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
            return self.chunk(choice)

        if (index := chunk.index) not in self._calls:
            self._calls[index] = 0
            yield part({"role": "assistant"})
        if chunk.reasoning_content:
            yield part({"reasoning_content": chunk.reasoning_content})
        if chunk.text or chunk.logprobs:
            yield part({"content": chunk.text}, self._logprobs(chunk.logprobs))
        for call in chunk.tool_calls:
            # Clients join the parts of every field, so the id and the name come only once.
            more = {"function": {"arguments": call.arguments}}
            delta = more if call.index < self._calls[index] else call.as_openai()
            self._calls[index] = call.index + 1
            yield part(self._with_old_form({"tool_calls": [{"index": call.index} | delta]}))
        if chunk.completion:
            yield part({}, finish=chunk.completion.finish_reason)

    def _with_old_form(self, message: dict[str, Any]) -> Any:
        if self._functions and "tool_calls" in message:
            return message | {"function_call": message["tool_calls"][0]["function"]}
        return message

    def _logprobs(self, entries: list[TokenLogprob] | None) -> shapes.ChatCompletionLogprobs | None:
        if entries is None:
            return None
        content = describe_tokens(self._tokenizer, entries, ids=self._ids)
        return {"content": content, "refusal": None}
