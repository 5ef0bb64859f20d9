"""Answers in the shapes of OpenAI's completions and chat completions."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..engine.generation import Generation
from ..engine.results import Chunk, Completion, TokenLogprob
from ..hookspecs import Tokenizer
from . import shapes


class _Responder:
    prefix: str

    def __init__(self, tokenizer: Tokenizer, model: str) -> None:
        self._tokenizer = tokenizer
        self._common: Any = {
            "id": f"{self.prefix}-{os.urandom(16).hex()}",
            "created": int(time.time()),
            "model": model,
        }

    def _response(self, kind: str, choices: list[Any], whole: Sequence[Completion] = ()) -> Any:
        response = {**self._common, "object": kind, "choices": choices}
        if whole:
            asked, said = whole[0].usage.prompt_tokens, sum(len(one.tokens) for one in whole)
            response["usage"] = shapes.CompletionUsage(
                prompt_tokens=asked, completion_tokens=said, total_tokens=asked + said
            )
        return response

    def _spell(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does, so that no two look alike."""
        piece = self._tokenizer.piece(token, special=True)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class TextResponder(_Responder):
    """Offsets count the characters from the start of the prompt, echoed or not."""

    prefix = "cmpl"

    def __init__(self, tokenizer: Tokenizer, model: str, *, prompt: str, echo: bool) -> None:
        super().__init__(tokenizer, model)
        self._start, self._echo = len(prompt), prompt if echo else ""

    def whole(self, answers: Sequence[Completion]) -> shapes.CreateCompletionResponse:
        choices = [
            shapes.CompletionChoice(
                text=self._echo + answer.text,
                index=index,
                logprobs=self._logprobs(answer.prompt_logprobs, answer.logprobs),
                finish_reason=answer.finish_reason,
            )
            for index, answer in enumerate(answers)
        ]
        response: shapes.CreateCompletionResponse = self._response(
            "text_completion", choices, answers
        )
        return response

    def chunks(
        self, chunks: Iterable[Chunk], jobs: Sequence[Generation]
    ) -> Iterator[shapes.CreateCompletionResponse]:
        def part(index: int, text: str, logprobs: Any, finish: str | None = None) -> Any:
            choice = {"text": text, "index": index, "logprobs": logprobs, "finish_reason": finish}
            return self._response("text_completion", [choice])

        begun = set()
        for chunk in chunks:
            if (index := chunk.index) not in begun:
                begun.add(index)
                if (echoed := jobs[index].prompt_logprobs()) or self._echo:
                    yield part(index, self._echo, self._logprobs(echoed, None))
            if chunk.text or chunk.logprobs:
                yield part(index, chunk.text, self._logprobs(None, chunk.logprobs))
            if chunk.completion:
                yield part(index, "", None, chunk.completion.finish_reason)

    def _logprobs(
        self, prompt: list[TokenLogprob] | None, answer: list[TokenLogprob] | None
    ) -> shapes.CompletionLogprobs | None:
        if prompt is None and answer is None:
            return None
        prompt, answer = prompt or [], answer or []
        return shapes.CompletionLogprobs(
            tokens=[entry.text for entry in prompt + answer],
            text_offset=[e.offset for e in prompt] + [self._start + e.offset for e in answer],
            token_logprobs=[entry.logprob for entry in prompt + answer],
            top_logprobs=[self._top(entry) for entry in prompt + answer],
        )

    def _top(self, entry: TokenLogprob) -> dict[str, float] | None:
        """The likeliest tokens, and the one that was taken."""
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in entry.top:
            top.setdefault(entry.text if token == entry.token else self._spell(token), logprob)
        top.setdefault(entry.text, entry.logprob)
        return top


class ChatResponder(_Responder):
    """With `functions`, a call is also given in the form that goes with that old argument."""

    prefix = "chatcmpl"

    def __init__(self, tokenizer: Tokenizer, model: str, *, functions: bool = False) -> None:
        super().__init__(tokenizer, model)
        self._functions = functions

    def whole(self, answers: Sequence[Completion]) -> shapes.CreateChatCompletionResponse:
        choices = [
            shapes.ChatCompletionResponseChoice(
                index=index,
                message=self._with_old_form(answer.message),
                logprobs=self._logprobs(answer.logprobs),
                finish_reason=answer.finish_reason,
            )
            for index, answer in enumerate(answers)
        ]
        response: shapes.CreateChatCompletionResponse = self._response(
            "chat.completion", choices, answers
        )
        return response

    def chunks(
        self, chunks: Iterable[Chunk]
    ) -> Iterator[shapes.CreateChatCompletionStreamResponse]:
        def part(index: int, delta: Any, logprobs: Any = None, finish: str | None = None) -> Any:
            choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
            return self._response("chat.completion.chunk", [choice])

        calls: dict[int, int] = {}  # How many each answer has begun.
        for chunk in chunks:
            if (index := chunk.index) not in calls:
                calls[index] = 0
                yield part(index, {"role": "assistant"})
            if chunk.reasoning_content:
                yield part(index, {"reasoning_content": chunk.reasoning_content})
            if chunk.text or chunk.logprobs:
                yield part(index, {"content": chunk.text}, self._logprobs(chunk.logprobs))
            for call in chunk.tool_calls:
                # Clients join the parts of every field, so the id and the name come only once.
                more = {"function": {"arguments": call.arguments}}
                delta = {"index": call.index} | (
                    more if call.index < calls[index] else call.as_openai()
                )
                calls[index] = call.index + 1
                yield part(index, self._with_old_form({"tool_calls": [delta]}))
            if chunk.completion:
                yield part(index, {}, finish=chunk.completion.finish_reason)

    def _with_old_form(self, message: dict[str, Any]) -> Any:
        if self._functions and "tool_calls" in message:
            return message | {"function_call": message["tool_calls"][0]["function"]}
        return message

    def _logprobs(self, entries: list[TokenLogprob] | None) -> shapes.ChatCompletionLogprobs | None:
        def described(token: int, logprob: float | None) -> Any:
            data = list(self._tokenizer.piece(token, special=True))
            return {"token": self._spell(token), "logprob": logprob, "bytes": data}

        if entries is None:
            return None
        content = [
            described(entry.token, entry.logprob)
            | {"token": entry.text, "top_logprobs": [described(*other) for other in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}
