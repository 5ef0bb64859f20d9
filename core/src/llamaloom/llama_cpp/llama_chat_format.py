"""Chat handlers and formatters."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from ..chat.named_templates import named_template
from ..chat.template import TemplateRenderer
from ..compat.texts import TextModel
from ..config.chat import ChatOptions
from ..engine.requests.generation_params import Prompt
from ..errors import InputError, ModelNotFoundError, UnsupportedError
from ..hub import fetch_model
from ..plugins import installed_plugins
from .llama_tokenizer import LlamaHFTokenizer

_TOOLS = ("functions", "function_call", "tools", "tool_choice")
_F = TypeVar("_F", bound=Callable[..., Any])


class LlamaChatCompletionHandler(Protocol):
    """A chat handler: `create_chat_completion` calls it with the model and all arguments."""

    def __call__(self, *, llama: Any, messages: Any, **kwargs: Any) -> Any: ...


@dataclass
class ChatFormatterResponse:
    """A formatted prompt, with its stop conditions."""

    prompt: str
    stop: str | list[str] | None = None
    stopping_criteria: Any = None
    added_special: bool = False


class ChatFormatter(Protocol):
    """A function that formats messages as a prompt."""

    def __call__(self, *, messages: Any, **kwargs: Any) -> ChatFormatterResponse: ...


class Jinja2ChatFormatter:
    """Formats messages with a Jinja chat template."""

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
        self._renderer = TemplateRenderer(template, origin="your formatter")

    def __call__(self, *, messages: Any, **kwargs: Any) -> ChatFormatterResponse:
        given: dict[str, Any] = {"eos_token": self.eos_token, "bos_token": self.bos_token} | kwargs
        prompt = self._renderer.render(
            messages, add_generation_prompt=self.add_generation_prompt, **given
        )
        return ChatFormatterResponse(prompt, [self.eos_token], self._criteria or None, True)

    @property
    def source(self) -> str:
        """The template, with its BOS and EOS written in."""
        marks = f"{{% set bos_token, eos_token = {self.bos_token!r}, {self.eos_token!r} %}}"
        return marks + self.template

    def to_chat_handler(self) -> LlamaChatCompletionHandler:
        """A handler that treats the template as a model's own, with tools and escaping."""
        more = {} if self.add_generation_prompt else {"add_generation_prompt": False}
        return _handler(self.source, [self.eos_token], self._criteria, more)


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


def hf_tokenizer_config_to_chat_formatter(
    tokenizer_config: Mapping[str, Any], add_generation_prompt: bool = True
) -> Jinja2ChatFormatter:
    """A chat formatter from the contents of a tokenizer_config.json."""
    if not isinstance(template := tokenizer_config.get("chat_template"), str):
        raise InputError("The tokenizer has no chat_template. Name a chat_format in its place.")
    marks = (tokenizer_config.get(name) or "" for name in ("eos_token", "bos_token"))
    eos, bos = (mark["content"] if isinstance(mark, Mapping) else mark for mark in marks)
    return Jinja2ChatFormatter(template, eos, bos, add_generation_prompt)


def hf_tokenizer_config_to_chat_completion_handler(
    tokenizer_config: Mapping[str, Any], add_generation_prompt: bool = True
) -> LlamaChatCompletionHandler:
    formatter = hf_tokenizer_config_to_chat_formatter(tokenizer_config, add_generation_prompt)
    return formatter.to_chat_handler()


def hf_autotokenizer_to_chat_formatter(
    pretrained_model_name_or_path: str | os.PathLike[str],
) -> Jinja2ChatFormatter:
    own = LlamaHFTokenizer.from_pretrained(os.fspath(pretrained_model_name_or_path)).hf_tokenizer
    names = "chat_template", "eos_token", "bos_token"
    return hf_tokenizer_config_to_chat_formatter({name: getattr(own, name) for name in names})


def hf_autotokenizer_to_chat_completion_handler(
    pretrained_model_name_or_path: str | os.PathLike[str],
) -> LlamaChatCompletionHandler:
    return hf_autotokenizer_to_chat_formatter(pretrained_model_name_or_path).to_chat_handler()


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
    return TextModel._handlers.get(name) or _handler(
        *named_template(name, {}, installed_plugins()), [], {}
    )


def _handler(
    source: str | None, stop: Sequence[str], criteria: list[Any], more: Mapping[str, Any]
) -> LlamaChatCompletionHandler:
    def handle(*, llama: TextModel, messages: Any, **kwargs: Any) -> Any:
        prompt = functools.partial(llama._chat_prompt, llama._with_template(source))
        given = _adding(kwargs, stop=stop, stopping_criteria=criteria)
        return llama._respond(prompt, {**more, **given, "messages": messages})

    return handle


def _adding(arguments: Mapping[str, Any], **lists: Any) -> dict[str, Any]:
    def listed(value: Any) -> list[Any]:
        return list(value) if isinstance(value, list | tuple) else [value] if value else []

    return {**arguments, **{n: listed(arguments.get(n)) + listed(v) for n, v in lists.items()}}


class Llava15ChatHandler:
    """A chat handler that loads a vision encoder, and uses LLaVA 1.5's format."""

    DEFAULT_SYSTEM_MESSAGE: str | None = (
        "A chat between a curious human and an artificial intelligence assistant.  The assistant "
        "gives helpful, detailed, and polite answers to the human's questions."
    )
    CHAT_FORMAT: str | None = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
        "{% else %}{{ '\\n' ~ m.role | upper ~ ': ' ~ m.content }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\nASSISTANT:' }}{% endif %}"
    )
    """None is the model's own template."""

    def __init__(
        self, clip_model_path: str | os.PathLike[str], verbose: bool = True, use_gpu: bool = True
    ) -> None:
        self.use_gpu = use_gpu
        if not os.path.isfile(clip_model_path):
            raise ModelNotFoundError(f"The image encoder {clip_model_path} does not exist.")
        self.clip_model_path, self.verbose = os.fspath(clip_model_path), verbose

    def __call__(self, *, llama: TextModel, messages: Any, **kwargs: Any) -> Any:
        llama._model.load_vision_encoder(self.clip_model_path, offload=self.use_gpu)
        told = any(isinstance(m, Mapping) and m.get("role") == "system" for m in messages)
        if self.DEFAULT_SYSTEM_MESSAGE and not told:
            messages = [{"role": "system", "content": self.DEFAULT_SYSTEM_MESSAGE}, *messages]
        return _handler(self.CHAT_FORMAT, [], [], {})(llama=llama, messages=messages, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str | None,
        local_dir: str | os.PathLike[str] | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> "Llava15ChatHandler":
        path = fetch_model(
            repo_id,
            filename=filename or "*mmproj*",
            local_dir=None if local_dir is None else Path(local_dir),
            cache_dir=None if cache_dir is None else Path(cache_dir),
            progress=kwargs.get("verbose", True),
        )
        return cls(path, **kwargs)


class MTMDChatHandler(Llava15ChatHandler):
    """A chat handler for any supported vision encoder, with the model's own template."""

    DEFAULT_SYSTEM_MESSAGE = CHAT_FORMAT = None


def _images_first(gap: str, **turns: str) -> str:
    """A template that puts a message's images before its texts, which are `@` in a role's turn."""
    halves = {role: turn.split("@") for role, turn in turns.items()}
    return (
        f"{{% set turns = {halves!r} %}}{{% for m in messages if m.role in turns %}}"
        "{% set parts = [{'type': 'text', 'text': m.content}] if m.content is string "
        "else m.content %}"
        f"{{% for part in parts if part.type == 'image' %}}<image>{{{{ {gap!r} }}}}{{% endfor %}}"
        "{% for part in parts if part.type == 'text' %}{{ turns[m.role] | join(part.text) }}"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
    )


class Llava16ChatHandler(Llava15ChatHandler):
    """The chat handler of LLaVA 1.6, with llama-cpp-python's format for it."""

    DEFAULT_SYSTEM_MESSAGE = (
        "A chat between a curious human and an artificial intelligence assistant. The assistant "
        "gives helpful, detailed, and polite answers to the human's questions. "
    )
    CHAT_FORMAT = _images_first("\n", system="@", user="@", assistant="@")


class MoondreamChatHandler(Llava15ChatHandler):
    """The chat handler of Moondream 2, which has no system message."""

    DEFAULT_SYSTEM_MESSAGE = None
    CHAT_FORMAT = _images_first("\n\n", user="Question: @\n\n", assistant="Answer:@\n\n")
