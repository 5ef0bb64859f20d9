"""Probes a chat template's capabilities, and rewrites messages to fit them."""

import functools
import itertools
from collections.abc import Sequence

from ..errors import ChatTemplateError, UnsupportedError
from ..hookspecs import ChatFormat, Message
from .images import MARK, as_parts
from .markers import Spacing
from .messages import as_json, result_as_text, text_of
from .placement import move_texts_off_calls, place_messages, probe_messages
from .reasoning_spacing import find_spacing
from .template import ChatTemplate
from .tool_fitting import fit_tools

_QUESTION = {"role": "user", "content": "probeQ"}
_MAX_TOOL_LISTS = 16
_ROLES = ("system", "user", "assistant", "tool")
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
_TOOL = {
    "type": "function",
    "function": {"name": "probeT", "description": "x", "parameters": _SCHEMA},
}
_FUNCTION = {"name": "probeC", "arguments": {"x": "probeV"}}
_CALL = {"id": "probe1234", "type": "function", "function": _FUNCTION}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "name": "probeC", "content": "probeR"}


class TemplateCaps:
    """A chat template's capabilities, each found by rendering probe messages."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Not functools.cache, whose reference cycle would keep the tokenizer after its model.
        self._texts: dict[tuple[str, bool], str] = {}
        self._openings: dict[tuple[str, bool], str | None] = {}
        self._spacings: dict[type[ChatFormat], Spacing] = {}
        self._fitted_tools: dict[str, list[Message]] = {}

    @functools.cached_property
    def no_tools(self) -> list[Message] | None:
        """The value that the template needs for `tools` when there are none."""
        return None if self._try([_QUESTION], None) else []

    @functools.cached_property
    def shows_tools(self) -> bool:
        return "probeT" in self._try([_QUESTION], [_TOOL])

    @functools.cached_property
    def shows_calls(self) -> bool:
        text = self._exchange("")
        return "probeV" in text and "probeR" in text

    @functools.cached_property
    def no_content(self) -> str | None:
        """The content of a message with only tool calls. Some templates end a turn for ""."""
        text = self._exchange(None)
        return None if "probeR" in text and len(text) < len(self._exchange("")) else ""

    @functools.cached_property
    def text_follows_results(self) -> bool:
        """Whether it writes the text of a message with calls only after their results."""
        text = self._exchange("probeW")
        return 0 <= text.find("probeR") < text.find("probeW")

    def fit_tools(self, tools: list[Message]) -> list[Message]:
        """The tools in a form that the template renders."""
        known = self._fitted_tools  # An agent sends the same ones with every request.
        if (key := as_json(tools)) not in known:
            fitted = fit_tools(tools, lambda some: bool(self._try([_QUESTION], some)))
            known = self._fitted_tools = dict([*known.items(), (key, fitted)][-_MAX_TOOL_LISTS:])
        return known[key]

    def spacing(self, form: type[ChatFormat]) -> Spacing:
        if form not in self._spacings:
            self._spacings[form] = find_spacing(self._template, form, self.no_tools)
        return self._spacings[form]

    def shows(self, shapes: str, *, tools: bool) -> bool:
        """Whether chats of these shapes keep all their messages, in order. See `placement`."""
        opening = functools.partial(self._opening, tools=tools)
        return opening("u") is None or all(  # If even that fails, no probe tells anything.
            # Some drop their default system prompt for a late one, which changes every turn.
            opening(shape) is not None and (shape != "us" or opening(shape) == opening("u"))
            for shape in shapes.split()
        )

    def _opening(self, shape: str, *, tools: bool) -> str | None:
        """The prompt before the first message, or None if a message is lost or moved."""
        if (shape, tools) not in self._openings:
            messages, texts = probe_messages(shape)
            text = self._try(self.completed(messages), [_TOOL] if tools else self.no_tools)
            places = [text.find(one) for one in texts]
            kept = -1 not in places and places == sorted(places)
            self._openings[shape, tools] = text[: places[0]] if kept else None
        return self._openings[shape, tools]

    def completed(self, messages: list[Message], *, shows_images: bool = False) -> list[Message]:
        """The messages, with their contents in the template's form."""
        for message in messages:
            if "tool_calls" in message and not message["content"]:
                message["content"] = self.no_content
            content = message["content"]
            has_image = shows_images and MARK in str(content)
            if has_image or (isinstance(content, str) and self.needs_parts(_role(message))):
                parts = as_parts(content) if shows_images else None
                message["content"] = parts or [{"type": "text", "text": content}]
        return messages

    def takes_parts(self, role: str) -> bool:
        text = self._shown(role, parts=True)
        return "probeP" in text and (
            text == self._shown(role, parts=False) or self.needs_parts(role)
        )

    def needs_parts(self, role: str) -> bool:
        """Whether content must be a list of parts, as some vision models' templates require."""
        plain = self._shown(role, parts=False)
        return "probeP" not in plain and "probeP" in self._shown(role, parts=True)

    def _shown(self, role: str, *, parts: bool) -> str:
        if (role, parts) not in self._texts:
            self._texts[role, parts] = self._show(role, parts=parts)
        return self._texts[role, parts]

    def _show(self, role: str, *, parts: bool) -> str:
        content = [{"type": "text", "text": "probeP"}] if parts else "probeP"
        message = {"role": role, "content": content}
        if role == "tool":
            return self._exchange("", _RESULT | message)
        before = [_QUESTION] if role == "assistant" else []
        after = [] if role == "user" else [_QUESTION]
        return self._try([*before, message, *after], self.no_tools)

    def _exchange(self, content: str | None, result: Message = _RESULT) -> str:
        call = {"role": "assistant", "content": content, "tool_calls": [_CALL]}
        return self._try([_QUESTION, call, result], [_TOOL])

    def _try(self, messages: list[Message], tools: list[Message] | None) -> str:
        try:
            return self._template.render(messages, tools=tools)
        except ChatTemplateError as error:
            if "it runs for" in str(error):  # Each further try would take as long.
                raise
            return ""


def fit_messages(
    messages: list[Message],
    tools: Sequence[Message],
    form: type[ChatFormat],
    caps: TemplateCaps,
    *,
    native: bool,
    shows_images: bool = False,
) -> list[Message]:
    """Rewrite messages for a template. Unless the format is `native`, tool use becomes text."""
    shows = functools.partial(caps.shows, tools=bool(tools and native and caps.shows_tools))
    first = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    if len(first) > 1 and not shows("ssu"):
        messages[: len(first)] = [first[-1] | {"content": "\n\n".join(map(text_of, first))}]
    for message in messages:
        textual = message["role"] == "tool" or "tool_calls" in message
        if isinstance(message["content"], list) and (
            (textual and not native) or not caps.takes_parts(_role(message))
        ):
            message["content"] = text_of(message)
    used = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
    calls = bool(used or tools) and native and caps.shows_calls
    if used and not calls:
        messages = _as_text(messages if form.parallel else _one_by_one(messages), form)
    if tools and not (native and caps.shows_tools):
        told = text_of(messages.pop(0)) + "\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": told + _instructions(tools, form)})
    messages = place_messages(messages, shows, calls=calls)
    if calls and not form.parallel:
        messages = _one_by_one(messages)
    if used and calls and caps.text_follows_results:
        move_texts_off_calls(messages)
    return list(map(form.adapt, caps.completed(messages, shows_images=shows_images)))


def _role(message: Message) -> str:
    """The role to probe. Probes are cached, so all roles that clients make up count as one."""
    return str(message["role"]) if message["role"] in _ROLES else "user"


def _one_by_one(messages: list[Message]) -> list[Message]:
    """Each call in a message of its own, followed by its result."""
    groups: list[list[Message]] = []
    asked: dict[str, list[Message]] = {}
    for before, message in itertools.pairwise([{}, *messages]):
        if message["role"] == "assistant" != before.get("role"):
            asked.clear()  # A result that is moved to an earlier turn would change its tokens.
        for number, call in enumerate(calls := message.get("tool_calls", ())):
            own = {"role": "assistant", "content": ""} if number else message
            groups.append(group := [own | {"tool_calls": [call]}])
            asked[call["id"]] = group
        if calls:
            continue
        if message["role"] == "tool" and message["tool_call_id"] in asked:
            asked[message["tool_call_id"]].append(message)
        else:
            groups.append([message])
    return [message for group in groups for message in group]


def _as_text(messages: list[Message], form: type[ChatFormat]) -> list[Message]:
    groups: list[list[Message]] = []
    results = False
    for message in messages:
        if message["role"] == "tool":
            message = result_as_text(message)
        elif calls := message.pop("tool_calls", None):
            functions = [call["function"] for call in calls]
            spelled = _written(form, [(f["name"], as_json(f["arguments"])) for f in functions])
            message["content"] = "\n".join(filter(None, [text_of(message), spelled]))
            results = True
        if results and groups and message["role"] == "user" == groups[-1][0]["role"]:
            groups[-1].append(message)  # Many templates insist that roles take turns.
        else:
            groups.append([message])
    return [g[0] | {"content": "\n".join(map(text_of, g))} if g[1:] else g[0] for g in groups]


def _instructions(tools: Sequence[Message], form: type[ChatFormat]) -> str:
    listed = "\n".join(as_json(tool["function"]) for tool in tools)
    return (
        f"You can call these functions:\n{listed}\n\n"
        "To call one, reply in this form, with its arguments as a JSON object:\n"
        f"{_written(form, [('function_name', as_json({'argument_name': 'value'}))])}\n"
        "If none is needed, answer in plain text."
    )


def _written(form: type[ChatFormat], calls: Sequence[tuple[str, str]]) -> str:
    if form.arguments:
        raise UnsupportedError(
            "This chat format needs a template that shows tools and their calls. Leave out "
            "tool_format, or use 'generic'."
        )
    head, _, tail = form.calls[0].replace("{ ", "{").replace(" }", "}").partition("@arguments")
    texts = [
        head.replace("@id", str(n)).replace("@name", name) + arguments + tail.replace("@id", str(n))
        for n, (name, arguments) in enumerate(calls)
    ]
    return form.before + form.between.join(texts) + form.after
