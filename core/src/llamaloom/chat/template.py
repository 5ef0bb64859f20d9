"""A model's chat template, and the tokens of a chat."""

import functools
from collections.abc import Callable, Mapping, Sequence

import jinja2

from ..errors import ChatTemplateError, InputError
from ..hookspecs import Tokenizer
from .disguise import Disguise
from .sandbox import compile_template


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, *, origin: str) -> None:
        """`origin` names the file that the template came from, for messages."""
        self._source = source
        self._tokenizer = tokenizer
        self._origin = origin
        try:
            self._template = compile_template(source)
        except Exception as error:
            raise ChatTemplateError(
                f"The chat template of {origin} does not compile: {_reason(error)}. "
                "Use another template, or give the model a plain prompt."
            ) from error

    def render(
        self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True
    ) -> str:
        """The prompt as text, in which users' words and control tokens look alike."""
        plain = _plain_messages(messages)
        try:
            return self._template.render(
                messages=plain,
                add_generation_prompt=add_generation_prompt,
                bos_token=self._spell(self._tokenizer.bos),
                eos_token=self._spell(self._tokenizer.eos),
                tools=None,
                documents=None,
            )
        except Exception as error:
            raise ChatTemplateError(
                f"The chat template of {self._origin} cannot render these messages: "
                f"{_reason(error)}. Check their roles and order, or use another template."
            ) from error

    def encode(
        self, messages: Sequence[Mapping[str, str]], *, add_generation_prompt: bool = True
    ) -> list[int]:
        """The prompt's tokens, BOS included. Only the template's own text gives control tokens."""
        tokens = self._encode_guarded(_plain_messages(messages), add_generation_prompt)
        bos = self._tokenizer.bos
        if self._tokenizer.adds_bos and bos is not None:
            first = next((token for token in tokens if self._spell(token).strip()), None)
            if first != bos:
                tokens.insert(0, bos)
        return tokens

    def _encode_guarded(
        self, messages: list[dict[str, str]], add_generation_prompt: bool
    ) -> list[int]:
        """Encode with as little of the messages hidden as keeps control tokens out of them.

        Hiding whole spellings is not enough, because a template may join two messages or cut a
        piece out of one, and so complete a spelling. Hiding every opener, such as "<", is enough,
        but blinds a template that looks for tags such as "</think>". So that rendering tells
        which control tokens are the template's own, and is used only if no other agrees with it.
        """
        texts = [value for message in messages for value in message.values()]
        disguise = Disguise(self._control_spellings, avoid="".join([self._source, *texts]))

        def hidden(hide: Callable[[str], str]) -> list[dict[str, str]]:
            # Templates compare roles with names, which an opener might be a letter of.
            return [
                {
                    key: disguise.hide_spellings(value) if key == "role" else hide(value)
                    for key, value in message.items()
                }
                for message in messages
            ]

        def encode(chat: list[dict[str, str]]) -> list[int]:
            text = self.render(chat, add_generation_prompt=add_generation_prompt)
            text, literal = disguise.reveal(text)
            return self._tokenizer.encode(text, special=True, literal=literal)

        guarded = hidden(disguise.hide_openers)
        safe = encode(guarded)
        if guarded != messages:
            for chat in messages, hidden(disguise.hide_spellings):
                tokens = encode(chat)
                if self._controls(tokens) == self._controls(safe):
                    return tokens
        return safe

    @functools.cached_property
    def _control_spellings(self) -> list[str]:
        return list(filter(None, map(self._spell, self._tokenizer.control_tokens)))

    def _controls(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._tokenizer.control_tokens]

    def _spell(self, token: int | None) -> str:
        if token is None:
            return ""
        return self._tokenizer.piece(token, special=True).decode(errors="surrogateescape")


def _plain_messages(messages: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Copies that hold only strings, so that a template can call no method of a caller's object."""
    plain = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message:
            raise InputError(
                f"messages[{index}] is {message!r:.80}. Give a mapping with a role and a content."
            )
        for key, value in message.items():
            if not isinstance(value, str):
                raise InputError(f"messages[{index}][{key!r}] is {value!r:.80}. Give a string.")
        plain.append({str(key): str.__str__(value) for key, value in message.items()})
    return plain


def _reason(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"line {error.lineno}: {error.message}".rstrip(".")
    kind = "" if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: "
    return f"{kind}{error}".rstrip(".")
