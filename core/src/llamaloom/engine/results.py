"""The results of generation and scoring."""

from dataclasses import InitVar, dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import ValidationError

from ..config.python_types import type_adapter
from ..config.validation import describe
from ..errors import OutputError

Finish = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class TokenLogprob:
    """A token with the model's log-probability, before any bias, penalty or temperature."""

    token: int
    text: str
    """The characters that this token completes, so that the texts add up to the whole."""
    offset: int
    """In characters, from the start of the prompt or of the answer."""
    logprob: float | None
    """None for a prompt's first token, which nothing predicts."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this place with their log-probabilities, best first."""


@dataclass(frozen=True)
class Usage:
    """The token counts of one request."""

    prompt_tokens: int
    cached_tokens: int
    """The prompt tokens that were found in the prefix cache or a prompt cache."""
    completion_tokens: int
    """Without the token that ended the answer."""
    drafted_tokens: int = field(default=0, compare=False)
    """The draft tokens that were verified. Their number depends on the machine's speed."""
    accepted_tokens: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Timings:
    """A request's times, in seconds. Steps that were shared with others count in full."""

    queue: float
    prompt: float
    """Until the first token."""
    generation: float


@dataclass(frozen=True)
class ToolCall:
    """A tool call that the model made, or in a stream the next part of one."""

    index: int
    """Its place among the calls of its answer."""
    id: str
    name: str
    arguments: str
    """A JSON object. It may be incomplete unless the answer finished with "tool_calls"."""

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class Completion:
    """A whole answer, with its usage and timings."""

    text: str
    tokens: list[int]
    finish_reason: Finish
    usage: Usage
    timings: Timings
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob] | None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    output_type: InitVar[Any] = None
    """The type of `parsed`. It is no field, so that `asdict` gives plain data."""

    def __post_init__(self, output_type: Any) -> None:
        vars(self)["output_type"] = output_type

    @cached_property
    def parsed(self) -> Any:
        """The answer as the type that `json_schema` or `response_format` gave, or as plain JSON.

        It is None without a schema, and for a reply that calls tools.
        """
        if (kind := vars(self)["output_type"]) is None or self.finish_reason == "tool_calls":
            return None
        if self.finish_reason != "stop":  # The start of a number would pass for the whole.
            raise OutputError(
                f"The answer was cut off, with the finish_reason {self.finish_reason!r}. "
                "Allow more with max_tokens or n_ctx, or limit the lengths in the schema."
            )
        try:
            return type_adapter(kind).validate_json(self.text)
        except ValidationError as error:
            raise OutputError(f"The answer does not fit its type: {describe(error)}.") from error

    @property
    def message(self) -> dict[str, Any]:
        """In OpenAI's form, for the next turn's messages."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning_content:
            message["reasoning_content"] = self.reasoning_content
        if self.tool_calls:
            calls = [call.as_openai() for call in self.tool_calls]
            message |= {"content": self.text or None, "tool_calls": calls}
        return message

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Chunk:
    """The next part of a streamed answer."""

    index: int
    """Which of a call's answers it belongs to."""
    text: str
    tokens: list[int]
    """Those chosen since the last chunk. Some of their text may still be held back."""
    logprobs: list[TokenLogprob] | None
    completion: Completion | None = None
    """The whole answer, if this is its last part."""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    """Each with the next part of its arguments."""

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Score:
    """The log-probability of a text, and of each of its tokens."""

    logprob: float
    """The sum of the tokens'."""
    tokens: list[TokenLogprob]


def generating_steps(completion: Completion) -> int:
    """The decode steps. Prefill gives the first token, and an end token is not in the usage."""
    cut = completion.finish_reason in ("length", "cancelled")
    return max(0, completion.usage.completion_tokens - (1 if cut else 0))


def describe_speed(completion: Completion) -> str:
    def rate(tokens: int, seconds: float) -> str:
        return f"{tokens} tokens in {seconds:.2f} s ({tokens / (seconds or 1):.1f} tokens/s)"

    usage, timings = completion.usage, completion.timings
    drafts = f"; {usage.accepted_tokens} of {usage.drafted_tokens} draft tokens accepted"
    return (
        f"prompt: {rate(usage.prompt_tokens - usage.cached_tokens, timings.prompt)}; "
        f"generation: {rate(generating_steps(completion), timings.generation)}"
        f"{drafts if usage.drafted_tokens else ''}"
    )
