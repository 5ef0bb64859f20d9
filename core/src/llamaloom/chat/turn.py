"""Prepares a chat turn: its prompt's tokens, and the grammar and the parser of its reply."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..config.chat import ChatOptions
from ..errors import (
    ChatTemplateError,
    PluginError,
    UnsupportedError,
    warn,
)
from ..hookspecs import ChatFormat, Frame, Message, Tokenizer
from ..modelfile import ModelFile
from ..plugins import Plugins
from .call_spelling import respell_calls
from .formats.call_ids import restore_call_ids
from .formats.detection import Detected, detect
from .grammar import reply_frame
from .images import MARK, Layout
from .markers import ReplySyntax
from .messages import as_json, plain, read_messages, read_tools
from .named_templates import named_template
from .outline import Outline, find_outline
from .output_parser import OutputParser
from .template import ChatTemplate
from .template_caps import TemplateCaps, fit_messages
from .tool_choice import callable_names, closed_schema, listed_tools
from .tool_list_cache import ToolListCache

_KEY = "tokenizer.chat_template"
_MAX_PROBED = 8  # Sets of a template's variables, whose formats are remembered.
_SWITCHES = "enable_thinking", "thinking"
_TAIL = 32  # The last tokens of a prompt, which tell whether its reasoning is open.


@dataclass(frozen=True)
class Turn:
    """One prepared chat turn: the prompt, and how to constrain and parse the reply."""

    tokens: list[int]
    """With `images.TILE` for each tile."""
    syntax: ReplySyntax
    frame: Frame
    shown: frozenset[int]
    """The control tokens that the output parser needs to see."""
    stop: Sequence[str]
    budget: int | None
    """The reasoning budget, in tokens."""
    inline: bool
    render: Callable[[], str]
    """The prompt as text."""
    outline: Callable[[Sequence[int]], Outline]
    """Finds the messages among the prompt's tokens, which may have images in place of tiles."""

    def output_parser(self, *, constrained: bool) -> OutputParser | None:
        """A parser for the reply, or None if the reply is all content."""
        syntax = self.syntax
        marked = syntax.tools or syntax.reasoning or syntax.format.answers or syntax.format.ending
        return OutputParser(syntax, inline=self.inline, constrained=constrained) if marked else None


class Chat:
    """A model's chat template and tool-call format. `template`, Jinja or a name, overrides."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        file: ModelFile,
        plugins: Plugins,
        *,
        template: object = None,
        origin: str | None = None,
    ) -> None:
        self._tokenizer, self._formats = tokenizer, plugins.chat_formats
        metadata, path = file.metadata, str(file.path)
        self._stop: Sequence[str] = ()
        self._sources = metadata.get(_KEY), metadata.get(f"{_KEY}.tool_use")
        self._origin = path if template is None else origin or "your own"
        if template is None and self._sources[0] in plugins.chat_templates.names:
            template = self._sources[0]  # Some files have only a template's name.
        if isinstance(template, str) and re.fullmatch(r"[\w.-]+", template):
            template, self._stop = named_template(template, metadata, plugins)
        if template is not None:
            if not (isinstance(template, str) and "messages" in template):
                raise ChatTemplateError(
                    f"The chat template {template!r:.60} never reads `messages`. Give Jinja source "
                    "or a format's name, and not a path."
                )
            self._sources = template, None
        if not (isinstance(self._sources[0], str) and self._sources[0]):
            raise ChatTemplateError(
                f"{path} has no chat template. Give one (chat_template, chat_format, "
                "--chat-template), or a text to continue."
            )
        self._templates: dict[str, ChatTemplate] = {}
        self._probed: dict[tuple[str, str], tuple[Detected, TemplateCaps]] = {}
        self._tool_lists = ToolListCache(tokenizer)
        self._template(self._sources[0])

    def prepare(
        self,
        given: Any,
        options: ChatOptions,
        *,
        layouts: Sequence[Layout] = (),
        placeholders: Sequence[str] = (),
        cache_salt: str = "",
    ) -> Turn:
        """Prepare a turn. For messages from `take_images`, give the layouts and placeholders.

        Only turns with the same `cache_salt` share the cached start of a prompt.
        """
        messages, tools = read_messages(given), read_tools(options.tools or ())
        respell_calls(messages, tools)
        callable_tools = callable_names(tools, options.tool_choice)
        usual, for_tools = self._sources
        wanted = callable_tools or any("tool_calls" in message for message in messages)
        source = str(for_tools if wanted and for_tools else usual)
        written = next((one for one in placeholders if one in source), None)
        template = self._template(source.replace(written, MARK) if written else source)
        variables = _variables(template, options)
        detected, caps = self._probe(template, variables)
        template, form, native = detected.template, detected.format, detected.native
        if options.tool_format:
            form = self._formats.load(options.tool_format)
            native = bool(form.signs)
        if wanted and not form.calls:
            raise self._formats.absent("a form for this model's tool calls")

        last = messages[-1]
        continued = options.continue_final_message
        if continued is None:
            answering = last["role"] == "assistant" and "tool_calls" not in last
            continued = answering and options.add_generation_prompt is None
        begun = (last["content"], last.get("reasoning_content")) if continued else None
        offered = listed_tools(tools, callable_tools)
        shown = offered and native and caps.shows_tools
        if native:
            restore_call_ids(messages, form)
        variables |= {
            "add_generation_prompt": options.add_generation_prompt is not False,
            "continue_final_message": continued,
        }
        marks = self._marks(form) if wanted else ()

        def given_with(messages: list[Message], tools: list[Message]) -> dict[str, Any]:
            fitted = fit_messages(
                messages, tools, form, caps, native=native, shows_images=bool(written)
            )
            listed = caps.fit_tools(tools) if shown else caps.no_tools
            return variables | {"messages": fitted, "tools": listed}

        def render_with(messages: list[Message], tools: list[Message]) -> str:
            return template.render(**given_with(messages, tools))

        def encode_with(tools: list[Message]) -> list[int]:
            given = given_with(plain(messages, "messages"), tools)
            special = options.parse_special
            return template.encode(**given, parse_special=special, marks=marks, layouts=layouts)

        settings = cache_salt, template, form, options.parse_special, repr(variables)
        tokens = self._tool_lists.encode(messages, offered, encode_with, settings)

        off = variables.get("enable_thinking") is False
        syntax = ReplySyntax(
            form,
            {
                name: closed_schema(tools[name]["function"]["parameters"], native=native)
                for name in callable_tools
            },
            strict=frozenset(n for n in callable_tools if tools[n]["function"].get("strict")),
            required=options.tool_choice not in ("auto", "none"),
            parallel=form.parallel
            and options.parallel_tool_calls
            and isinstance(options.tool_choice, str),
            reasoning=_reasoning(detected, options),
            may_reason=not off,
        )
        tail = "".join(map(template.spell, tokens[-_TAIL:]))
        syntax, answer = _with_start_state(syntax, tail.rstrip(), begun)
        budget = 0 if off else options.reasoning_budget
        if syntax.reasoning and budget is not None:
            syntax = replace(
                syntax,
                spacing=caps.spacing(detected.format),
                line_breaks=len(tail) - len(tail.rstrip("\n")),
                reasoned=syntax.start == "reasoning"
                and not tail.rstrip().endswith(syntax.reasoning[0]),
            )
        patterns = "\0".join(syntax.patterns())
        controls = {text: token for text, token in template.controls.items() if text in patterns}
        return Turn(
            tokens,
            syntax,
            reply_frame(syntax, controls, answer),
            frozenset(controls.values()),
            self._stop,
            budget=budget,
            inline=options.reasoning_format == "none",
            render=lambda: render_with(plain(messages, "messages"), offered).replace(
                MARK, written or "<__media__>"
            ),
            outline=functools.partial(
                find_outline, messages, offered, render_with, self._tokenizer
            ),
        )

    @property
    def source(self) -> str:
        """The Jinja source of the template that is used when there are no tools."""
        return str(self._sources[0])

    def detected(self) -> Detected:
        """The format of a chat with tools, under the template's default variables."""
        usual, for_tools = self._sources
        return self._probe(self._template(str(for_tools or usual)), {})[0]

    def _template(self, source: str) -> ChatTemplate:
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self._tokenizer, origin=self._origin)
        return self._templates[source]

    def _probe(
        self, template: ChatTemplate, variables: Mapping[str, Any]
    ) -> tuple[Detected, TemplateCaps]:
        given = {name: plain(v, name) for name, v in variables.items() if name not in _SWITCHES}
        key = template.source, as_json(given)
        if not (probed := self._probed.get(key)):
            detected = detect(template, self._tokenizer, self._declared, given)
            probed = detected, TemplateCaps(detected.template)
            self._probed = dict([*self._probed.items(), (key, probed)][-_MAX_PROBED:])
        return probed

    @functools.cached_property
    def _declared(self) -> dict[str, type[ChatFormat]]:
        declared = {}
        for name in self._formats.names:
            try:
                declared[name] = self._formats.load(name)
            except PluginError as error:
                warn(f"{error} Chat goes on without it.")
        return declared

    def _marks(self, form: type[ChatFormat]) -> set[str]:
        """The tags of its calls that are tokens."""
        patterns = " ".join(ReplySyntax(form, {"": {}}).patterns())
        return set(filter(self._is_token, re.findall(r"<[^<>\s]+>", patterns)))

    def _is_token(self, text: str) -> bool:
        return len(self._tokenizer.encode(text, special=True)) == 1


def _reasoning(detected: Detected, options: ChatOptions) -> tuple[str, str] | None:
    if detected.reasons:
        return detected.format.reasoning
    if options.reasoning or options.reasoning_budget:
        warn("reasoning and reasoning_budget have no effect: this model does not reason.")
    return None


def _variables(template: ChatTemplate, options: ChatOptions) -> dict[str, Any]:
    variables = dict(options.chat_template_kwargs)
    if options.reasoning_effort not in (None, "none"):
        variables["reasoning_effort"] = options.reasoning_effort
    for name in variables.keys() - {"enable_thinking"}:
        if not re.search(rf"\b{re.escape(name)}\b", template.source):
            warn(f"{name} has no effect: the chat template of {template.origin} never reads it.")
    off = options.reasoning_budget == 0 or options.reasoning_effort == "none"
    if (thinks := False if off else options.reasoning) is not None:
        variables = dict.fromkeys(_SWITCHES, thinks) | variables
    return variables


def _with_start_state(
    syntax: ReplySyntax, tail: str, begun: tuple[Any, Any] | None
) -> tuple[ReplySyntax, str]:
    """The syntax as the prompt ends, and the answer so far. `begun` is the continued message."""
    opener, closer = syntax.reasoning or ("\0", "\0")
    if begun is None:
        if tail.endswith(opener):
            return replace(syntax, start="reasoning"), ""
        # A mark that ends answers too may be how every prompt ends.
        closed = tail.endswith(closer) and closer != syntax.format.answer_end
        return replace(syntax, start="reasoned") if closed else syntax, ""
    content, reasoning = begun
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    if syntax.reasoning and (text.rfind(opener) > text.rfind(closer) or (reasoning and not text)):
        return replace(syntax, start="reasoning"), ""
    answer = text.rpartition(closer)[2].lstrip() if closer in text else text
    form = syntax.format
    first = re.split(r"[\s@]", form.before or form.calls[0])[0] if syntax.tools else "{"
    if first not in ("", "{") and first in answer:
        raise UnsupportedError(
            f"A last message with {first!r} cannot be continued. Use tool_choice to start a call."
        )
    return replace(syntax, start="answer"), answer
