"""Turns users' prompts, messages and options into what the engine takes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..config.options import RequestOptions
from ..config.validation import validate
from ..engine.caches import PromptCache
from ..engine.generation import Prompt, Recipe
from ..engine.model import LoadedModel
from ..engine.sampling import configure_samplers
from ..errors import ChatTemplateError, InputError, UnsupportedError
from .callbacks import make_callbacks

if TYPE_CHECKING:
    from ..chat import ChatTemplate

Text = str | Sequence[int]
"""A text, or its tokens."""
Messages = Sequence[Mapping[str, Any]]


def make_recipe(
    model: LoadedModel, options: Mapping[str, Any], cache: PromptCache | None, *, stream: bool
) -> Recipe:
    """An option that is None has its default."""
    given = {name: value for name, value in options.items() if value is not None}
    callbacks = make_callbacks(
        given.pop("logits_processor", None), given.pop("stopping_criteria", None)
    )
    if "grammar" in given:
        raise UnsupportedError(f"grammar={given['grammar']!r:.40}: not supported yet.")
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    own = {name: given.pop(name) for name in RequestOptions.model_fields if name in given}
    samplers = configure_samplers(model.plugins, given, others=RequestOptions.model_fields)
    return Recipe(validate(RequestOptions, own), samplers, callbacks, cache, stream)


def check_cache(cache: object) -> PromptCache | None:
    if cache is not None and not isinstance(cache, PromptCache):
        raise InputError(f"The cache is {cache!r:.40}. Give a RAM cache, a disk cache or None.")
    return cache


def as_text(text: str | bytes) -> str:
    if isinstance(text, bytes):
        return text.decode(errors="surrogateescape")
    if not isinstance(text, str):
        raise InputError(f"Expected a str or bytes, not {text!r:.40}.")
    return text


def listed(inputs: Any, *, chat: bool = False) -> tuple[list[Any], bool]:
    """One input or several as a list, and whether it was one. An empty list is no inputs."""
    if isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable):
        return [inputs], True
    items = list(inputs)
    single = bool(items) and isinstance(items[0], Mapping if chat else int | np.integer)
    return [items] if single else items, single


def text_prompt(model: LoadedModel, prompt: Text) -> Prompt:
    """A text may spell control tokens."""
    if isinstance(prompt, str | bytes):
        tokens, bos = model.encode(text := as_text(prompt), special=True), model.tokenizer.bos
        return Prompt(tokens if tokens or bos is None else [bos], text)
    if isinstance(prompt, Mapping):
        raise InputError(f"The prompt is {prompt!r:.40}. Give a text, or chat with messages.")
    if not isinstance(prompt, Iterable):
        raise InputError(f"The prompt is {prompt!r:.40}. Give a text or token ids.")
    return Prompt(model.checked(prompt))


def embedding_inputs(
    model: LoadedModel, texts: Sequence[Any], encode: Callable[[str], list[int]]
) -> list[list[int]]:
    for index, text in enumerate(texts):
        if not isinstance(text, Iterable):
            raise InputError(f"The input at index {index} is {text!r:.40}. Give a text.")
    return [encode(as_text(t)) if isinstance(t, str | bytes) else model.checked(t) for t in texts]


def make_template(model: LoadedModel, source: str | None) -> "ChatTemplate":
    from ..chat import ChatTemplate

    if source is not None and not (isinstance(source, str) and "messages" in source):
        raise ChatTemplateError(
            f"The chat template {source!r:.60} never reads `messages`. Give Jinja source, and not "
            "a name or a path."
        )
    origin = "your own" if source else str(model.file.path)
    source = source or model.file.metadata.get("tokenizer.chat_template")
    if not isinstance(source, str) or not source:
        raise ChatTemplateError(
            f"{model.file.path} has no chat template. Give one (chat_template, chat_format), "
            "or a text to continue."
        )
    return ChatTemplate(source, model.tokenizer, origin=origin)


def plain_messages(messages: Messages | str) -> list[dict[str, str]]:
    """OpenAI's messages with text in every field. A lone text is the user's message."""
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if (
        isinstance(messages, Mapping)
        or not isinstance(messages, Iterable)
        or not (messages := list(messages))
    ):
        raise InputError(f"The messages are {messages!r:.40}. Give a list of at least one.")
    return [_plain(message, index) for index, message in enumerate(messages)]


def _plain(message: Any, index: int) -> Any:
    if not isinstance(message, Mapping):
        return message  # The template says what is wrong with it.
    if message.get("tool_calls") or message.get("function_call"):
        raise UnsupportedError(f"messages[{index}] has a tool call: not supported yet.")
    if "content" not in message:
        raise InputError(f"messages[{index}] has no content. Its keys are {list(message)!r:.80}.")
    content = "" if message["content"] is None else message["content"]
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise UnsupportedError(
                f"messages[{index}] has a part that is no text: not supported yet."
            )
        content = "\n".join(map(str, texts))
    given = {key: value for key, value in message.items() if value not in (None, [], {})}
    return given | {"content": content}
