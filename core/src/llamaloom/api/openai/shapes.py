"""The types of OpenAI's responses, under llama-cpp-python's names."""

from typing import Literal

from typing_extensions import NotRequired, TypedDict


class CompletionUsage(TypedDict):
    """The token counts of a completion."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class CompletionLogprobs(TypedDict):
    """The log-probabilities of a text completion."""

    tokens: list[str]
    text_offset: list[int]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(TypedDict):
    """One choice of a text completion."""

    text: str
    index: int
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class _Response(TypedDict):
    id: str
    created: int
    model: str


class CreateCompletionResponse(_Response):
    """A text completion, or a chunk of one."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[CompletionUsage]


class ChatCompletionTopLogprobToken(TypedDict):
    """A token with its log-probability."""

    token: str
    logprob: float
    bytes: list[int] | None


class ChatCompletionLogprobToken(ChatCompletionTopLogprobToken):
    """A generated token with its likeliest alternatives."""

    top_logprobs: list[ChatCompletionTopLogprobToken]


class ChatCompletionLogprobs(TypedDict):
    """The log-probabilities of a chat completion."""

    content: list[ChatCompletionLogprobToken] | None
    refusal: list[ChatCompletionLogprobToken] | None


class _ChatChoice(TypedDict):
    index: int
    logprobs: ChatCompletionLogprobs | None
    finish_reason: str | None


class ChatCompletionMessageToolCallFunction(TypedDict):
    """A called function's name, and its arguments as JSON."""

    name: str
    arguments: str


class ChatCompletionMessageToolCall(TypedDict):
    """One tool call."""

    id: str
    type: Literal["function"]
    function: ChatCompletionMessageToolCallFunction


class ChatCompletionMessageToolCallChunk(TypedDict):
    """A streamed part of a tool call. Only the first has its id and its name."""

    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: ChatCompletionMessageToolCallFunction


class ChatCompletionResponseMessage(TypedDict):
    """The assistant's message."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ChatCompletionMessageToolCall]]
    function_call: NotRequired[ChatCompletionMessageToolCallFunction]


class ChatCompletionResponseChoice(_ChatChoice):
    """One choice of a chat completion."""

    message: ChatCompletionResponseMessage


class CreateChatCompletionResponse(_Response):
    """A chat completion."""

    object: Literal["chat.completion"]
    choices: list[ChatCompletionResponseChoice]
    usage: CompletionUsage


class ChatCompletionStreamResponseDelta(TypedDict, total=False):
    """A streamed part of the assistant's message."""

    role: Literal["assistant"]
    content: str | None
    reasoning_content: str
    tool_calls: list[ChatCompletionMessageToolCallChunk]
    function_call: ChatCompletionMessageToolCallFunction


class ChatCompletionStreamResponseChoice(_ChatChoice):
    """One choice of a streamed chat completion."""

    delta: ChatCompletionStreamResponseDelta


class CreateChatCompletionStreamResponse(_Response):
    """A chunk of a streamed chat completion."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatCompletionStreamResponseChoice]


class EmbeddingData(TypedDict):
    """One input's embedding."""

    index: int
    object: str
    embedding: list[float] | list[list[float]] | str


class EmbeddingUsage(TypedDict):
    """The token counts of an embedding request."""

    prompt_tokens: int
    total_tokens: int


class CreateEmbeddingResponse(TypedDict):
    """The embeddings of a request's inputs."""

    object: Literal["list"]
    model: str
    data: list[EmbeddingData]
    usage: EmbeddingUsage
