"""Each call of `Engine` as its requests, and as the shape of its result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from ..config.chat import ChatOptions
from ..config.validation import validate
from ..engine.requests.base import Floats, Request
from ..engine.requests.generation import GenerationRequest
from ..engine.requests.generation_params import Prompt
from ..engine.requests.pooling_request import Pooling, PoolingRequest, result_width
from ..engine.results import Completion, Score
from ..engine.state.prompt_cache import PromptCache
from ..errors import InputError, UnsupportedError
from ..memory import common_length
from .input_processor import InputProcessor, as_text, listed, with_images
from .params import RequestDefaults, Settings

_T = TypeVar("_T")


@dataclass(frozen=True)
class Call(Generic[_T]):
    """A call's requests, and the function that reads its result once they have run."""

    requests: Sequence[Request]
    result: Callable[[], _T]


def completions(
    inputs: InputProcessor,
    given: Any,
    options: Settings,
    *,
    chat: bool,
    stream: bool,
    cache: PromptCache | None,
) -> Call[Completion | list[Completion]]:
    inputs.model.require("logits")
    items, single = listed(given, chat=chat)
    options = dict(options)
    if (system := options.pop("system", None)) is not None and not chat:
        raise InputError("system is an option of a chat. Give messages, and not a text.")
    params = inputs.params(options, chat=chat)
    prompts = [inputs.prompt(_with_system(one, system), params) for one in items]
    requests = inputs.generations(prompts, params, stream=stream, cache=cache)
    if single and "n" not in params.given:
        return Call(requests, lambda: requests[0].completion)
    return Call(requests, lambda: [request.completion for request in requests])


def embeddings(
    inputs: InputProcessor,
    given: Any,
    pooling: Pooling | None,
    dimensions: int | None,
    **options: Any,
) -> Call[Floats | list[Floats]]:
    (texts, single), pooling = listed(given), inputs.pooling(pooling)
    requests = inputs.embeddings(texts, pooling, dimensions=dimensions, **options)
    if single:
        return Call(requests, lambda: requests[0].results[0])
    if pooling == "none":
        return Call(requests, lambda: [request.results[0] for request in requests])
    width = result_width(inputs.model, pooling, dimensions)
    return Call(requests, lambda: _stack(requests, width))


def rankings(
    inputs: InputProcessor, query: str, documents: Any, truncate: bool
) -> Call[Floats | float]:
    texts, single = listed(documents)
    requests = inputs.rankings(query, texts, truncate=truncate)

    def result() -> Any:
        rows = _stack(requests, result_width(inputs.model, "rank"))
        rows = rows[:, 0] if rows.shape[1] == 1 else rows
        return rows[0].tolist() if single else rows

    return Call(requests, result)


def scores(inputs: InputProcessor, given: Any, context: str) -> Call[Score | list[Score]]:
    model, (texts, single) = inputs.model, listed(given)
    inputs = InputProcessor(model, RequestDefaults())  # Nothing is sampled or constrained.
    before = model.encode(context := as_text(context), special=True)
    prompts = []
    for text in texts:
        if isinstance(text, str | bytes):
            prompt = inputs.text_prompt(context + as_text(text))
        else:
            prompt = Prompt((before if context else []) + model.checked(text))
        prompts.append(replace(prompt, given=common_length(before, prompt.tokens)))
    params = inputs.params({"max_tokens": 0, "prompt_logprobs": 0})
    requests = inputs.generations(prompts, params)
    return Call(requests, lambda: _score(requests[0]) if single else list(map(_score, requests)))


def intermediates(
    inputs: InputProcessor, given: Any, names: Any, options: Settings
) -> Call[dict[str, Floats] | list[dict[str, Floats]]]:
    names = tuple(dict.fromkeys(listed(names)[0]))
    for name in names:
        inputs.model.require(name)
    given, chat = find_messages(given)
    items, single = listed(given, chat=chat)
    requests = []
    for index, item in enumerate(items):
        item, chat = find_messages(item)
        prompt = lone_prompt(inputs, item, [], options, chat=chat)
        if prompt.image_spans:
            raise UnsupportedError("intermediates takes no images. Leave them out of the messages.")
        what = "The text" if single else f"The text at index {index}"
        inputs.model.check_length(prompt.tokens, what=what)
        requests.append(PoolingRequest(prompt.tokens, range(len(prompt.tokens)), names))

    def result() -> Any:
        tables = [dict(zip(names, request.results, strict=True)) for request in requests]
        return tables[0] if single else tables

    return Call(requests, result)


def lone_prompt(
    inputs: InputProcessor, text: Any, images: list[Any], options: Settings, *, chat: bool
) -> Prompt:
    """A prompt that nothing is generated for. A text with chat options is a user's message."""
    given = {name: value for name, value in options.items() if value is not None}
    if chat or given:
        text = _with_system(text, given.pop("system", None))
        chatting = validate(ChatOptions, {**inputs.defaults.chatting, **given})
        return inputs.chat_prompt(with_images(text, images), chatting)
    return inputs.image_prompt(text, images) if images else inputs.text_prompt(text)


def find_messages(given: Any) -> tuple[Any, bool]:
    """The input, as a list if it was an iterator, and whether it starts with a message."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        given = list(given)
    first = given
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return given, isinstance(first, Mapping)


def _with_system(messages: Any, system: Any) -> Any:
    """What is no list of messages is left to be refused."""
    if system is None:
        return messages
    if not isinstance(system, str):
        raise InputError(f"system is {system!r:.40}. Give a text.")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if isinstance(messages, Mapping) or not isinstance(messages, Iterable):
        return messages
    return [{"role": "system", "content": system}, *messages]


def _stack(requests: Sequence[PoolingRequest], width: int) -> Floats:
    rows = [request.results[0] for request in requests]
    return np.array(rows, np.float32).reshape(len(rows), width)


def _score(request: GenerationRequest) -> Score:
    tokens = request.completion.prompt_logprobs or []
    return Score(sum(token.logprob or 0.0 for token in tokens), tokens)
