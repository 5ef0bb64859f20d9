"""A model's chat template, and the tokens of a chat."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jinja2

from ..errors import ChatTemplateError, InputError
from ..hookspecs import Tokenizer
from ..templating.limits import metered
from ..templating.sandbox import compile_template
from .images import TILE, Layout, encode_around
from .message_style import MessageStyle
from .messages import as_json, plain
from .special_token_escape import SpecialTokenEscape

Messages = Sequence[Mapping[str, Any]]
_Renderer = TypeVar("_Renderer", bound="TemplateRenderer")
_CUT = "CONTINUEFROMHERE "  # It ends in a space, to tell whether the template trims.


class TemplateRenderer:
    """Renders a Jinja chat template to text, in a sandbox."""

    def __init__(self, source: str, *, origin: str) -> None:
        """`origin` names the file that the template came from, for messages."""
        self.source, self.origin = source, origin
        self._usual: dict[str, Any] = {"tools": None, "documents": None}
        self.style = MessageStyle()
        try:
            self._template = compile_template(source)
        except Exception as error:
            raise ChatTemplateError(
                f"The chat template of {origin} does not compile: {_reason(error)}. "
                "Use another template, or give the model a plain prompt."
            ) from error

    def styled(self: _Renderer, style: MessageStyle) -> _Renderer:
        """The same template, which gets its messages in this style."""
        other = copy.copy(self)
        other.style = style
        return other

    def render(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **variables: Any,
    ) -> str:
        """The prompt as text, in which users' words and control tokens look alike.

        `variables` are the template's others, such as `tools`.
        """
        given = _given(
            messages, self.style, add_generation_prompt, continue_final_message, variables
        )
        return self._render(given, cut=continue_final_message)

    def _render(self, given: Mapping[str, Any], *, cut: bool) -> str:
        try:
            with metered(given):
                text = self._template.render({**self._usual, **given})
        except Exception as error:
            raise ChatTemplateError(
                f"The chat template of {self.origin} cannot render these messages: "
                f"{_reason(error)}. Check their roles and order, or use another template."
            ) from error
        if not cut:
            return text
        text, found, rest = text.rpartition(_CUT.strip())
        if not found:
            raise ChatTemplateError(
                f"The chat template of {self.origin} leaves out the text that is to be continued."
            )
        return text if rest.startswith(" ") else text.rstrip()


class ChatTemplate(TemplateRenderer):
    """A chat template with its tokenizer, which turns messages into a prompt's tokens."""

    def __init__(self, source: str, tokenizer: Tokenizer, *, origin: str) -> None:
        super().__init__(source, origin=origin)
        self._tokenizer = tokenizer
        self._usual |= {
            "bos_token": self.spell(tokenizer.bos),
            "eos_token": self.spell(tokenizer.eos),
        }

    def encode(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        parse_special: bool = False,
        marks: Collection[str] = (),
        layouts: Sequence[Layout] = (),
        **variables: Any,
    ) -> list[int]:
        """The prompt's tokens, BOS included.

        Only the template's own text gives control tokens, unless `parse_special` is set. Nor do
        users and tools then give the tokens of `marks`. There is one of `layouts` for each image.
        """
        given = _given(
            messages, self.style, add_generation_prompt, continue_final_message, variables
        )
        render = functools.partial(self._render, cut=continue_final_message)
        if parse_special:
            encode = functools.partial(self._tokenizer.encode, special=True)
            tokens = encode_around(render(given), layouts, encode)
        else:
            tokens = self._encode_guarded(given, render, marks, layouts)
        bos = self._tokenizer.bos
        if self._tokenizer.adds_bos and bos is not None:
            first = next(
                (token for token in tokens if token == TILE or self.spell(token).strip()), None
            )
            if first != bos:
                tokens.insert(0, bos)
        return tokens

    def spell(self, token: int | None) -> str:
        if token is None or token == TILE:
            return ""
        return self._tokenizer.piece(token, special=True).decode(errors="surrogateescape")

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """The control tokens, by their spelling."""
        return {text: t for t in self._tokenizer.control_tokens if (text := self.spell(t))}

    def _encode_guarded(
        self,
        given: dict[str, Any],
        render: Callable[[dict[str, Any]], str],
        marks: Collection[str],
        layouts: Sequence[Layout],
    ) -> list[int]:
        """Encode with as little of the messages hidden as keeps control tokens out of them.

        Hiding whole spellings is not enough, because a template may join two messages or cut a
        piece out of one, and so complete a spelling. Hiding every opener, such as "<", is enough,
        but blinds a template that looks for tags such as "</think>". So that rendering tells
        which control tokens are the template's own, and is used only if no other agrees with it.
        """
        avoid = self.source + as_json(given)
        marked = SpecialTokenEscape(
            [mark for mark in marks if mark not in self.controls], avoid=avoid
        )
        escape = SpecialTokenEscape(
            self.controls, avoid=avoid + marked.hide_spellings("".join(marks))
        )

        def hidden(value: Any, hide: Callable[[str], str], *, name: bool = False) -> Any:
            if isinstance(value, dict):
                return {
                    hidden(key, hide, name=True): hidden(item, hide, name=key in ("role", "type"))
                    for key, item in value.items()
                }
            if isinstance(value, list):
                return [hidden(item, hide) for item in value]
            if not isinstance(value, str):
                return value
            # Templates compare these with names, which an opener might be a letter of.
            return (escape.hide_spellings if name and value.isidentifier() else hide)(value)

        def encode(variables: dict[str, Any]) -> list[int]:
            return encode_around(render(variables), layouts, encode_text)

        def encode_text(escaped: str) -> list[int]:
            text, literal = escape.reveal(escaped)
            literal = sorted(literal + marked.hidden_spellings(text))
            return self._tokenizer.encode(marked.reveal(text)[0], special=True, literal=literal)

        for message in given["messages"]:
            if message["role"] in ("user", "tool") and "content" in message:
                message["content"] = hidden(message["content"], marked.hide_spellings)
        guarded = hidden(given, escape.hide_openers)
        safe = encode(guarded)
        if guarded != given:
            for variables in given, hidden(given, escape.hide_spellings):
                try:
                    tokens = encode(variables)
                except ChatTemplateError:  # Some refuse a message that spells their marks.
                    continue
                if self._controls(tokens) == self._controls(safe):
                    return tokens
        return safe

    def _controls(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token in self._tokenizer.control_tokens]


def _given(
    messages: Messages,
    style: MessageStyle,
    prompted: bool,
    continued: bool,
    variables: Mapping[str, Any],
) -> dict[str, Any]:
    copies = plain(list(messages), "messages")
    for index, message in enumerate(copies):
        if not isinstance(message, dict) or "role" not in message:
            raise InputError(
                f"messages[{index}] is {message!r:.80}. Give a mapping with a role and a content."
            )
    if continued:
        last = copies[-1] if copies else {}
        thinking = (key for key in ("reasoning_content", "thinking") if last.get(key))
        key = "content" if str(last.get("content") or "").strip() else next(thinking, "content")
        if isinstance(last.get(key), list):
            last, key = last[key][-1], "text"
        if not (isinstance(last, dict) and isinstance(last.get(key), str)):
            raise InputError("The last message does not end in a text that could be continued.")
        last[key] += _CUT
    for message in copies:
        style.apply(message)
    own = {"messages": copies, "add_generation_prompt": prompted and not continued}
    return {name: plain(value, name) for name, value in variables.items()} | own


def _reason(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"line {error.lineno}: {error.message}".rstrip(".")
    kind = "" if isinstance(error, jinja2.TemplateError) else f"{type(error).__name__}: "
    return f"{kind}{error}".rstrip(".")
