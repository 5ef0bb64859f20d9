"""Chat handlers and formatters. Those for images can be imported, but not yet used."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ..api import requests
from ..api.texts import TextModel
from ..chat.formats import named_template
from ..chat.template import Renderer
from ..config.chat import ChatOptions
from ..engine.generation import Prompt
from ..errors import UnsupportedError

_TOOLS = ("functions", "function_call", "tools", "tool_choice")
_F = TypeVar("_F", bound=Callable[..., Any])


class LlamaChatCompletionHandler(Protocol):
    """`create_chat_completion` hands it the model and all of its own arguments."""

    def __call__(self, *, llama: Any, messages: Any, **kwargs: Any) -> Any: ...


@dataclass
class ChatFormatterResponse:
    prompt: str
    stop: str | list[str] | None = None
    stopping_criteria: Any = None
    added_special: bool = False


class ChatFormatter(Protocol):
    def __call__(self, *, messages: Any, **kwargs: Any) -> ChatFormatterResponse: ...


class Jinja2ChatFormatter:
    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: Sequence[int] | None = None,
    ) -> None:
        self.template, self.eos_token, self.bos_token = template, eos_token, bos_token
        self.add_generation_prompt = add_generation_prompt
        self.stop_token_ids = ids = set(stop_token_ids or ())
        self._criteria = [lambda tokens, _: tokens[-1] in ids] if ids else []
        self._renderer = Renderer(template, origin="your formatter")

    def __call__(self, *, messages: Any, **kwargs: Any) -> ChatFormatterResponse:
        given: dict[str, Any] = {"eos_token": self.eos_token, "bos_token": self.bos_token} | kwargs
        prompt = self._renderer.render(
            messages, add_generation_prompt=self.add_generation_prompt, **given
        )
        return ChatFormatterResponse(prompt, [self.eos_token], self._criteria or None, True)

    def to_chat_handler(self) -> LlamaChatCompletionHandler:
        """It treats the template as a model's own: with tools, and users' text as text."""
        marks = f"{{% set bos_token, eos_token = {self.bos_token!r}, {self.eos_token!r} %}}"
        more: dict[str, Any] = (
            {} if self.add_generation_prompt else {"add_generation_prompt": False}
        )
        return _handler(marks + self.template, [self.eos_token], self._criteria, more)


def chat_formatter_to_chat_completion_handler(
    formatter: ChatFormatter,
) -> LlamaChatCompletionHandler:
    """A formatter gives one text, so a message in it can spell control tokens."""

    def handle(*, llama: TextModel, messages: Any, **kwargs: Any) -> Any:
        made = formatter(messages=messages, **{name: kwargs.get(name) for name in _TOOLS})

        def prompt(_: Any, options: ChatOptions) -> Prompt:
            if asked := options.model_dump(exclude_defaults=True):
                raise UnsupportedError(
                    f"{min(asked)} is not supported with a formatter of your own. Use a template."
                )
            return Prompt(llama.tokenize(made.prompt, not made.added_special, special=True))

        given = _adding(kwargs, stop=made.stop, stopping_criteria=made.stopping_criteria)
        return llama._respond(prompt, given | {"messages": messages})

    return handle


def register_chat_completion_handler(name: str) -> Callable[[_F], _F]:
    def register(handler: _F) -> _F:
        TextModel._handlers[name] = handler
        return handler

    return register


def register_chat_format(name: str) -> Callable[[_F], _F]:
    def register(formatter: _F) -> _F:
        TextModel._handlers[name] = chat_formatter_to_chat_completion_handler(formatter)
        return formatter

    return register


def get_chat_completion_handler(name: str) -> Callable[..., Any]:
    return TextModel._handlers.get(name) or _handler(*named_template(name, {}), [], {})


def _handler(
    source: str, stop: Sequence[str], criteria: list[Any], more: Mapping[str, Any]
) -> LlamaChatCompletionHandler:
    def handle(*, llama: TextModel, messages: Any, **kwargs: Any) -> Any:
        prompt = functools.partial(llama._chat_prompt, requests.make_chat(llama._model, source))
        given = _adding(kwargs, stop=stop, stopping_criteria=criteria)
        return llama._respond(prompt, {**more, **given, "messages": messages})

    return handle


def _adding(arguments: Mapping[str, Any], **lists: Any) -> dict[str, Any]:
    def listed(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [value] if value else []

    return {**arguments, **{n: listed(arguments.get(n)) + listed(v) for n, v in lists.items()}}


class Llava15ChatHandler:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(f"{type(self).__name__}: images are not supported yet.")

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> "Llava15ChatHandler":
        return cls()


class Llava16ChatHandler(Llava15ChatHandler):
    pass
