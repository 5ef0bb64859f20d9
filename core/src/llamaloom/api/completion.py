"""A generation in the shape of OpenAI's completions."""

import os
import time
from collections.abc import Iterator
from typing import Literal, TypedDict

from ..engine.generation import Generation


class CompletionChoice(TypedDict):
    text: str
    index: int
    logprobs: None
    finish_reason: str | None


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionChunk(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[CompletionChoice]


class CreateCompletionResponse(CompletionChunk):
    usage: CompletionUsage


class Completion:
    def __init__(self, generation: Generation, *, model: str, echo: str) -> None:
        self._generation = generation
        self._model = model
        self._echo = echo
        self._id = f"cmpl-{os.urandom(16).hex()}"
        self._created = int(time.time())

    def whole(self) -> CreateCompletionResponse:
        generation = self._generation
        text = self._echo + "".join(generation)
        usage = CompletionUsage(
            prompt_tokens=generation.prompt_length,
            completion_tokens=generation.answer_length,
            total_tokens=len(generation.tokens),
        )
        return {**self._chunk(text, generation.finish), "usage": usage}

    def chunks(self) -> Iterator[CompletionChunk]:
        if self._echo:
            yield self._chunk(self._echo, None)
        for text in self._generation:
            yield self._chunk(text, None)
        yield self._chunk("", self._generation.finish)

    def _chunk(self, text: str, finish: str | None) -> CompletionChunk:
        choice = CompletionChoice(text=text, index=0, logprobs=None, finish_reason=finish)
        return CompletionChunk(
            id=self._id,
            object="text_completion",
            created=self._created,
            model=self._model,
            choices=[choice],
        )
