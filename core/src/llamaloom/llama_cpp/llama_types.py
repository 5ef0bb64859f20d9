"""The types of requests and responses. All are plain dicts when the program runs."""
# ruff: noqa: F403, F405

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from ..api.openai.shapes import *


class ChatCompletionRequestMessageContentPartImageImageUrl(TypedDict):
    """An image's URL."""

    url: str
    detail: NotRequired[Literal["auto", "low", "high"]]


class ChatCompletionRequestMessageContentPart(TypedDict):
    """A text or an image in a message."""

    type: Literal["text", "image_url"]
    text: NotRequired[str]
    image_url: NotRequired[str | ChatCompletionRequestMessageContentPartImageImageUrl]


class ChatCompletionRequestMessage(TypedDict):
    """One message of a chat."""

    role: Literal["system", "user", "assistant", "tool", "function"]
    content: NotRequired[str | list[ChatCompletionRequestMessageContentPart] | None]
    name: NotRequired[str]
    tool_calls: NotRequired[list[ChatCompletionMessageToolCall]]
    tool_call_id: NotRequired[str]


class ChatCompletionToolFunction(TypedDict):
    """A function, with the JSON Schema of its parameters."""

    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]


class ChatCompletionTool(TypedDict):
    """A tool that the model may call."""

    type: Literal["function"]
    function: ChatCompletionToolFunction


class ChatCompletionNamedToolChoiceFunction(TypedDict):
    """The name of the function to call."""

    name: str


class ChatCompletionNamedToolChoice(TypedDict):
    """A `tool_choice` that names one tool."""

    type: Literal["function"]
    function: ChatCompletionNamedToolChoiceFunction


class ChatCompletionRequestResponseFormat(TypedDict):
    """A `response_format`: text, or JSON with an optional schema."""

    type: Literal["text", "json_object"]
    schema: NotRequired[Any]


ChatCompletionRequestSystemMessage = ChatCompletionRequestMessage
ChatCompletionRequestUserMessage = ChatCompletionRequestMessage
ChatCompletionRequestAssistantMessage = ChatCompletionRequestMessage
ChatCompletionRequestToolMessage = ChatCompletionRequestMessage
ChatCompletionRequestFunctionMessage = ChatCompletionRequestMessage
ChatCompletionRequestMessageContentPartText = ChatCompletionRequestMessageContentPart
ChatCompletionRequestMessageContentPartImage = ChatCompletionRequestMessageContentPart
ChatCompletionFunction = ChatCompletionToolFunction
ChatCompletionToolChoiceOption = Literal["none", "auto", "required"] | ChatCompletionNamedToolChoice
ChatCompletionRequestFunctionCall = Literal["none", "auto"] | ChatCompletionNamedToolChoiceFunction
ChatCompletionMessageToolCalls = list[ChatCompletionMessageToolCall]
ChatCompletionResponseFunctionCall = ChatCompletionMessageToolCallFunction
ChatCompletionStreamResponseDeltaEmpty = ChatCompletionStreamResponseDelta
ChatCompletionFunctions = ChatCompletionToolFunction
ChatCompletionFunctionParameters = dict[str, Any]
ChatCompletionFunctionCallOption = ChatCompletionNamedToolChoiceFunction
ChatCompletionRequestFunctionCallOption = ChatCompletionNamedToolChoiceFunction
ChatCompletionRequestAssistantMessageFunctionCall = ChatCompletionMessageToolCallFunction
ChatCompletionMessageToolCallChunkFunction = ChatCompletionMessageToolCallFunction
ChatCompletionStreamResponseDeltaFunctionCall = ChatCompletionMessageToolCallFunction
JsonType = int | float | str | bool | list[Any] | dict[str, Any] | None

Completion = CreateCompletionResponse
CompletionChunk = CreateCompletionResponse
CreateCompletionStreamResponse = CreateCompletionResponse
ChatCompletion = CreateChatCompletionResponse
ChatCompletionChoice = ChatCompletionResponseChoice
ChatCompletionMessage = ChatCompletionResponseMessage
ChatCompletionChunk = CreateChatCompletionStreamResponse
ChatCompletionStreamResponse = CreateChatCompletionStreamResponse
ChatCompletionChunkChoice = ChatCompletionStreamResponseChoice
ChatCompletionChunkDelta = ChatCompletionStreamResponseDelta
ChatCompletionChunkDeltaEmpty = ChatCompletionStreamResponseDelta
ChatCompletionResponseFunction = ChatCompletionMessageToolCallFunction
ChatCompletionFunctionCall = ChatCompletionMessageToolCallFunction
Embedding = EmbeddingData
