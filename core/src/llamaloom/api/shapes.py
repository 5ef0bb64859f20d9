"""The types of OpenAI's responses, under llama-cpp-python's names."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    text_offset: list[int]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(TypedDict):
    text: str
    index: int
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class _Response(TypedDict):
    id: str
    created: int
    model: str


class CreateCompletionResponse(_Response):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[CompletionUsage]


class ChatCompletionTopLogprobToken(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatCompletionLogprobToken(ChatCompletionTopLogprobToken):
    top_logprobs: list[ChatCompletionTopLogprobToken]


class ChatCompletionLogprobs(TypedDict):
    content: list[ChatCompletionLogprobToken] | None
    refusal: list[ChatCompletionLogprobToken] | None


class _ChatChoice(TypedDict):
    index: int
    logprobs: ChatCompletionLogprobs | None
    finish_reason: str | None


class ChatCompletionResponseMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None


class ChatCompletionResponseChoice(_ChatChoice):
    message: ChatCompletionResponseMessage


class CreateChatCompletionResponse(_Response):
    object: Literal["chat.completion"]
    choices: list[ChatCompletionResponseChoice]
    usage: CompletionUsage


class ChatCompletionStreamResponseDelta(TypedDict, total=False):
    role: Literal["assistant"]
    content: str | None


class ChatCompletionStreamResponseChoice(_ChatChoice):
    delta: ChatCompletionStreamResponseDelta


class CreateChatCompletionStreamResponse(_Response):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatCompletionStreamResponseChoice]


class Embedding(TypedDict):
    index: int
    object: str
    embedding: list[float] | list[list[float]] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class CreateEmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage
