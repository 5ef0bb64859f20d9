"""The prompts of requests: texts, tokens and mixtures of the two, and chats."""

from collections.abc import Sequence
from typing import Any

from ..api import requests
from ..chat.turn import Turn
from ..engine.generation import Prompt
from ..engine.model import LoadedModel
from ..errors import InputError, UnsupportedError
from . import fields
from .served import Served


def split_prompts(given: Any) -> tuple[list[Any], bool]:
    """And whether it was one. As in llama-server, a list with a token in it is a single prompt."""
    single = not isinstance(given, list) or any(isinstance(item, int) for item in given)
    return [given] if single else given, single


def read_prompt(model: LoadedModel, given: Any) -> Prompt:
    if isinstance(given, dict) and "prompt_string" in given:
        if given.get("multimodal_data"):
            raise UnsupportedError("multimodal_data is not supported. Leave it out.")
        given = given["prompt_string"]
    if isinstance(given, str):
        return requests.text_prompt(model, given)
    return Prompt(mixed_tokens(model, given, add_special=True, special=True))


def mixed_tokens(model: LoadedModel, given: Any, *, add_special: bool, special: bool) -> list[int]:
    """Only a text at the start gets the tokens that the model expects around one."""
    if not isinstance(given, str | list):
        raise InputError(f"The prompt is {given!r:.40}. Give a text or token ids.")
    tokens: list[int] = []
    for index, part in enumerate([given] if isinstance(given, str) else given):
        if isinstance(part, str):
            tokens += model.encode(part, add_special=add_special and not index, special=special)
        else:
            tokens.append(part)
    return model.checked(tokens)


def prompt_text(model: LoadedModel, prompt: Prompt, *, special: bool) -> str:
    if prompt.text is not None:
        return prompt.text
    return model.decode(prompt.tokens, special=special).decode(errors="replace")


def chat_turn(served: Served, messages: Sequence[Any], given: dict[str, Any]) -> Turn:
    """The options of a chat are removed from `given`."""
    options = requests.take_chat_options(fields.chat_options(served, given))
    return served.chatting.prepare(messages, options)


def chat_prompt(served: Served, messages: Sequence[Any], given: dict[str, Any]) -> Prompt:
    turn = chat_turn(served, messages, given)
    return Prompt(turn.tokens, reply=turn)
