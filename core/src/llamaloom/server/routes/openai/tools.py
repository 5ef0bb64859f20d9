"""Offers OpenAI's custom tools, namespaces and tool search to the model as plain functions."""

from dataclasses import dataclass
from typing import Any

import pydantic_core

from ....errors import ConstraintError, InputError
from ...http import notes
from ...http.context import MAX_OBJECTS
from .tool_grammars import to_pattern

SEARCH = "tool_search"
_MAX_NAME = 128
_NOT_SHOWN = ("type", "defer_loading", "execution")


@dataclass(frozen=True)
class ToolName:
    """A tool as the client knows it."""

    kind: str
    """Its type: function, custom or tool_search."""
    name: str
    namespace: str | None = None


class Toolset:
    """The tools of a request to the Responses API."""

    def __init__(self, tools: list[Any]) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        self.names: dict[str, ToolName] = {}
        """Both are keyed by the name that the model sees."""
        # Nothing but the client's own search could load a deferred tool.
        self._searches = any(map(_is_client_search, tools))
        for name, function in self._read(tools):
            if function["name"] in self.functions:
                raise InputError(f"Two tools are named {function['name']!r:.80}. Rename one.")
            self._add(name, function)

    def extend(self, tools: Any, *, deferred: bool) -> list[dict[str, Any]]:
        """Add the tools that an input item brings, and return their functions."""
        if not isinstance(tools, list):
            raise InputError(f"An item's tools are {tools!r:.80}. Give a list.")
        self._searches |= any(map(_is_client_search, tools))
        read = self._read(tools)
        for name, function in read:
            known = self.functions.get(function["name"])
            # One that the prompt lists already stays there, so that no earlier token changes.
            if not known or known.get("defer_loading"):
                self._add(name, function | {"defer_loading": True} if deferred else function)
        return [function for _, function in read]

    def _add(self, name: ToolName, function: dict[str, Any]) -> None:
        self.functions[function["name"]], self.names[function["name"]] = function, name
        if len(self.functions) > MAX_OBJECTS:
            raise InputError(f"There are more than {MAX_OBJECTS:,} tools. Give fewer.")

    def _read(
        self, tools: list[Any], namespace: str | None = None
    ) -> list[tuple[ToolName, dict[str, Any]]]:
        read = []
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(name), "tools": list(inner)} if (
                    not namespace
                ):
                    if len(name) > _MAX_NAME:
                        raise InputError(f"The namespace {name!r:.40} has too long a name.")
                    members = self._read(inner, name)
                    if members and (about := tool.get("description")):
                        first = members[0][1]
                        first["description"] = (
                            f"{about}\n\n{first.get('description') or ''}".strip()
                        )
                    read += members
                case {"type": "function" | "custom" as kind}:
                    fields = tool.get(kind, tool)
                    if not (isinstance(fields, dict) and isinstance(fields.get("name"), str)):
                        raise InputError(f"The tool {tool!r:.80} has no name. Give it one.")
                    function = custom_function(fields) if kind == "custom" else _function(fields)
                    function["name"] = qualified(fields["name"], namespace)
                    if self._searches and fields.get("defer_loading"):
                        function["defer_loading"] = True
                    read.append((ToolName(kind, fields["name"], namespace), function))
                case _ if _is_client_search(tool):
                    read.append((ToolName(SEARCH, SEARCH), _function(tool | {"name": SEARCH})))
                case {"type": str(kind)} if kind != "namespace":
                    notes.note(f"Tools of the type {kind!r:.40} are not supported, and left out.")
                case _:
                    raise InputError(
                        f"A tool is {tool!r:.80}. Give a function, a custom tool, or a namespace "
                        "of those."
                    )
        return read


def _is_client_search(tool: Any) -> bool:
    return isinstance(tool, dict) and (tool.get("type"), tool.get("execution")) == (
        SEARCH,
        "client",
    )


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tool.items() if key not in _NOT_SHOWN}


def qualified(name: Any, namespace: Any) -> Any:
    """The name that the model sees. "functions" is the namespace of tools that have none."""
    if not (namespace and isinstance(name, str)) or namespace == "functions":
        return name
    return f"{str(namespace).removesuffix('__')}__{name}"


def function_choice(choice: Any) -> Any:
    """A `tool_choice` of either API, with its tools named as the model sees them."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list()} as allowed}:
            return function_choice(allowed | {"type": "allowed_tools"})
        case {"type": "allowed_tools", "tools": list(tools)}:
            return choice | {"tools": list(map(function_choice, tools))}
        case {"type": "custom", "custom": {"name": name}} | {"name": name}:
            return {"name": qualified(name, choice.get("namespace"))}
        case {"type": "tool_search"}:
            return {"name": SEARCH}
    return choice


def custom_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A custom tool as a function whose one argument, `input`, is the tool's free text."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case None | {"type": "text"}:
            pass
        case {"grammar": {"syntax": "lark" | "regex" as syntax, "definition": str(grammar)}} | {
            "syntax": "lark" | "regex" as syntax,
            "definition": str(grammar),
        }:
            description += f"\n\nThe input must follow this {syntax} grammar:\n{grammar}"
            try:
                text["pattern"] = to_pattern(syntax, grammar)
            except ConstraintError as error:
                name = tool.get("name")
                notes.note(f"The grammar of {name!r:.60} is described, and not enforced: {error}.")
        case other:
            raise InputError(
                f"A custom tool's format is {other!r:.80}. Give the type text, or grammar with a "
                "definition and the syntax lark or regex."
            )
    schema: dict[str, Any] = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
    }
    schema["additionalProperties"] = False
    return {"name": tool.get("name"), "description": description.strip(), "parameters": schema}


class CustomInput:
    """Reads a custom tool's text out of its function's arguments, as they arrive."""

    def __init__(self) -> None:
        self._arguments = self.text = ""

    def add(self, arguments: str) -> str:
        """Take the next part of the arguments, and return what that adds to the text."""
        self._arguments += arguments
        try:
            value = pydantic_core.from_json(self._arguments, allow_partial="trailing-strings")
        except ValueError:  # They have not begun.
            return ""
        text = value.get("input") if isinstance(value, dict) else None
        more = text[len(self.text) :] if isinstance(text, str) else ""
        self.text += more
        return more


class ChatTools:
    """A chat completion's `messages` and `fields`, with its custom tools as functions."""

    def __init__(self, messages: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        self.messages, self.fields = list(map(_with_function_calls, messages)), dict(fields)
        self._custom: list[Any] = []
        self._streamed: dict[tuple[int, int], CustomInput] = {}
        if isinstance(tools := fields.get("tools"), list):
            self.fields["tools"] = list(map(self._as_function, tools))
        if "tool_choice" in fields:
            self.fields["tool_choice"] = function_choice(fields["tool_choice"])

    def call(self, choice: int, call: dict[str, Any]) -> dict[str, Any]:
        """A function's call, or a streamed part of one, in the form that its tool has."""
        function, place = call["function"], (choice, call.get("index", -1))
        if "name" in function:
            self._streamed.pop(place, None)
            if function["name"] in self._custom:
                self._streamed[place] = CustomInput()
        if place not in self._streamed:
            return call
        custom = {"input": self._streamed[place].add(function["arguments"])}
        rest = {key: value for key, value in call.items() if key != "function"}
        if "name" in function:
            return rest | {"type": "custom", "custom": {"name": function["name"]} | custom}
        return rest | {"custom": custom}

    def _as_function(self, tool: Any) -> Any:
        match tool:
            case {"type": "custom", "custom": dict(custom)} | ({"type": "custom"} as custom):
                self._custom.append(custom.get("name"))
                return custom_function(custom)
        return tool


def _with_function_calls(message: dict[str, Any]) -> dict[str, Any]:
    def as_function(call: Any) -> Any:
        match call:
            case {"custom": {"name": name, "input": text}}:
                return {"id": call.get("id"), "name": name, "arguments": {"input": text}}
        return call

    calls = message.get("tool_calls")
    listed = isinstance(calls, list)
    return message | {"tool_calls": list(map(as_function, calls or ()))} if listed else message
