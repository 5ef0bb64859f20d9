"""The prompts of requests: texts, tokens and mixtures of the two, and chats."""

import bisect
from collections.abc import Sequence
from typing import Any

from ..api.params import RequestParams, Settings, listed_images
from ..chat.images import take_images
from ..chat.messages import as_json
from ..engine.model import LoadedModel
from ..engine.requests.generation_params import Prompt
from ..errors import ContextOverflowError, InputError, UnsupportedError
from .fields import read_params
from .http.context import RequestContext
from .served_model import ServedModel

_RENDERED = ("tools", "functions", "chat_template_kwargs")


def split_prompts(given: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether one was given. As in llama-server, a list with a token is one."""
    single = not isinstance(given, list) or any(isinstance(item, int) for item in given)
    return [given] if single else given, single


def read_prompt(ctx: RequestContext, served: ServedModel, given: Any) -> Prompt:
    model, wrapped = served.model, isinstance(given, dict) and "prompt_string" in given
    ctx.check_text(served, given["prompt_string"] if wrapped else given)
    if wrapped:
        if images := listed_images(given.get("multimodal_data")):
            urls = [
                one if str(one).startswith("data:") else f"data:;base64,{one}" for one in images
            ]
            return served.inputs.image_prompt(given["prompt_string"], urls, ctx.server.media)
        given = given["prompt_string"]
    if isinstance(given, str):
        return served.inputs.text_prompt(given)
    return Prompt(mixed_tokens(model, given, add_special=True, special=True))


def mixed_tokens(model: LoadedModel, given: Any, *, add_special: bool, special: bool) -> list[int]:
    """Tokenize a mix of texts and token ids. Only a text at the start gets special tokens added."""
    if not isinstance(given, str | list):
        raise InputError(f"The prompt is {given!r:.40}. Give a text or token ids.")
    tokens: list[int] = []
    for index, part in enumerate([given] if isinstance(given, str) else given):
        if isinstance(part, str):
            tokens += model.encode(part, add_special=add_special and not index, special=special)
        else:
            tokens.append(part)
    return model.checked(tokens)


def with_suffix(served: ServedModel, prompt: Prompt, suffix: str) -> Prompt:
    if prompt.image_spans:
        raise UnsupportedError("Images cannot go in a prompt that has a suffix. Leave one out.")
    after = served.inputs.continuation(suffix, served.model.tokenizer.encode)
    first = served.spec.serving.spm_infill
    return served.inputs.infill_prompt(prompt.tokens, after, suffix_first=first)


def prompt_text(model: LoadedModel, prompt: Prompt, *, special: bool) -> str:
    if prompt.text is not None:
        return prompt.text
    return model.decode(prompt.tokens, special=special).decode(errors="replace")


def read_chat(
    ctx: RequestContext, served: ServedModel, messages: Sequence[Any], fields: Settings
) -> tuple[Prompt, RequestParams]:
    """A chat's prompt and parameters, from the messages and fields of a chat completion."""
    texts, _ = take_images(messages)  # Images have limits of their own.
    ctx.check_text(served, (texts, [fields.get(name) for name in _RENDERED]))
    params = read_params(served, fields, chat=True)
    messages = [_with_reasoning(_with_refusals_as_text(message)) for message in messages]
    return served.inputs.prompt(messages, params, ctx.server.media, ctx.caller), params


def read_recent_chat(
    ctx: RequestContext, served: ServedModel, chat: list[Any], fields: Settings, reserve: int
) -> tuple[Prompt, RequestParams, int]:
    """`read_chat` without the oldest turns that do not fit, and the number of messages dropped.

    The last turn and system messages stay. The answer gets room for `reserve` tokens, or for a
    quarter of the context if that is less.
    """
    room = served.context - min(reserve, served.context // 4)
    turns = [index for index, message in enumerate(chat) if message.get("role") == "user"]
    starts = [0, *turns[1:]]

    def since(start: int) -> tuple[Prompt, RequestParams, int]:
        kept = [one for one in chat[:start] if one.get("role") in ("system", "developer")]
        return *read_chat(ctx, served, kept + chat[start:], fields), start - len(kept)

    def if_it_fits(start: int) -> tuple[Prompt, RequestParams, int] | None:
        try:
            read = since(start)
        except ContextOverflowError:
            return None
        return read if len(read[0].tokens) <= room else None

    if len(starts) == 1:
        return since(0)
    if whole := if_it_fits(0):
        return whole
    first = bisect.bisect_left(starts, True, 1, len(starts) - 1, key=lambda s: bool(if_it_fits(s)))
    return since(starts[first])


def tool_definition(function: dict[str, Any]) -> str:
    """The text that introduces a deferred tool, where a search has found it."""
    shown = {key: function.get(key) for key in ("name", "description", "parameters")}
    return f"This tool is now available: {as_json(shown)}"


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """vLLM, Ollama and OpenRouter have other names for a message's `reasoning_content`."""
    message = dict(message)
    plain, details = message.pop("reasoning", None), message.pop("reasoning_details", None)
    parts = [one for one in details if isinstance(one, dict)] if isinstance(details, list) else []
    detailed = "".join(str(part.get("text") or part.get("summary") or "") for part in parts)
    if thought := message.get("reasoning_content") or plain or detailed:
        message["reasoning_content"] = thought
    return message


def _with_refusals_as_text(message: dict[str, Any]) -> dict[str, Any]:
    """A conversation may have begun with OpenAI, where refusals have a form of their own."""

    def as_text(part: Any) -> Any:
        return part["refusal"] if isinstance(part, dict) and part.get("refusal") else part

    if isinstance(content := message.get("content"), list):
        return message | {"content": list(map(as_text, content))}
    if not content and message.get("refusal"):
        return message | {"content": message["refusal"]}
    return message
