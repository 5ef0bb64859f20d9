"""Validates chat messages and tools, and normalizes OpenAI's many forms of them."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from ..errors import InputError, UnsupportedError
from ..hookspecs import Message
from .function_tools import FunctionTool
from .markers import NAME

_MAX_DEPTH = 100
_ROLES = {"function": "tool", "developer": "system"}


def plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy that holds only JSON's types, so that a template can call no method of a caller's."""
    if isinstance(value, str):
        return str.__str__(value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if depth > _MAX_DEPTH:
        raise InputError(f"{where:.60}... is nested more than {_MAX_DEPTH} deep.")
    if isinstance(value, BaseModel):  # Such as a message of the `openai` package.
        value = value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, Mapping):
        return {str(k): plain(item, f"{where}[{k!r}]", depth + 1) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, f"{where}[{index}]", depth + 1) for index, item in enumerate(value)]
    raise InputError(f"{where} is {value!r:.80}. Give a string, or other data that JSON can hold.")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def text_of(message: Message) -> str:
    content: str | list[Message] = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def result_as_text(result: Message) -> Message:
    """A tool's result as a message of the user's."""
    text = f"The result of {result.get('name', 'the call')}: {text_of(result)}"
    return {"role": "user", "content": text}


def read_messages(messages: Any) -> list[Message]:
    """Normalized messages. Tool calls get ids and parsed arguments, and results their names.

    A lone text is the user's message.
    """
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    listed = isinstance(messages, Iterable) and not isinstance(messages, Mapping)
    if not listed or not (messages := list(messages)):
        raise InputError(f"The messages are {messages!r:.40}. Give a list of at least one.")
    read, unanswered = [], dict[str, str]()
    for index, given in enumerate(plain(messages, "messages")):
        read.append(message := _message(given, f"messages[{index}]"))
        if "tool_calls" in message:
            if index and read[-2]["role"] != "assistant":
                unanswered.clear()
            unanswered |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        elif message["role"] == "tool":
            call = message["tool_call_id"] = str(
                message.get("tool_call_id") or next(iter(unanswered), f"call{index}")
            )
            if call in unanswered:
                message.setdefault("name", unanswered.pop(call))
    return read


def _message(given: Any, where: str) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise InputError(f"{where} is {given!r:.80}. Give a mapping with a role and a content.")
    message = {key: value for key, value in given.items() if value not in (None, [], {})}
    if "function_call" in message:
        message.setdefault("tool_calls", [message.pop("function_call")])
    if not ("content" in given or "tool_calls" in message or "reasoning_content" in message):
        raise InputError(f"{where} has no content. Its keys are {list(given)!r:.80}.")
    message["role"] = _ROLES.get(message["role"], message["role"])
    content = message["content"] = "" if given.get("content") is None else given["content"]
    if isinstance(content, list) and (parts := _parts(content)) is not None:
        message["content"] = parts or ""
    elif message["role"] == "tool" and not isinstance(content, str):
        message["content"] = as_json(content)
    elif isinstance(content, list):
        raise UnsupportedError(f"{where} has a part that is neither text nor image: not supported.")
    elif not isinstance(content, str):
        raise InputError(f"{where}['content'] is {content!r:.80}. Give a string.")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise InputError(f"{where}['reasoning_content'] is no string.")
    if "tool_calls" in message:
        if not isinstance(calls := message["tool_calls"], list):
            raise InputError(f"{where}['tool_calls'] is {calls!r:.80}. Give a list.")
        message["tool_calls"] = [
            _call(call, f"{where}['tool_calls'][{number}]") for number, call in enumerate(calls)
        ]
    return message


def _parts(content: list[Any]) -> list[Message] | None:
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        return None
    return [{"type": "text", "text": text} for text in texts]


def _call(call: Any, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} is {call!r:.80}. Give a function with a name and arguments.")
    given = arguments = function.get("arguments") or {}
    if isinstance(given, str):
        try:
            arguments = plain(json.loads(given), where)
        except (ValueError, RecursionError):
            arguments = None
    if not isinstance(arguments, dict):  # A reply may have been cut off within its call.
        arguments = {"arguments": given}
    return {
        "id": str(call.get("id") or "call" + "x".join(re.findall(r"\d+", where))),
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments},
    }


def read_tools(tools: Iterable[Any]) -> dict[str, Message]:
    """The tools by name, in OpenAI's form. Bare definitions, classes and functions count too."""
    read = {}
    for index, tool in enumerate(tools):
        if isinstance(tool, type) and issubclass(tool, BaseModel):
            schema = tool.model_json_schema()
            described = schema.pop("description", "")
            tool = {"name": tool.__name__, "description": described, "parameters": schema}
        elif inspect.isroutine(tool):
            tool = FunctionTool(tool).definition
        tool = plain(tool, where := f"tools[{index}]")
        if isinstance(tool, dict) and tool.get("type", "function") != "function":
            raise UnsupportedError(f"{where} has the type {tool['type']!r:.40}. Give a function.")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        name = function.get("name") if isinstance(function, dict) else None
        if not (function and isinstance(name, str) and re.fullmatch(NAME, name)):
            raise InputError(
                f"{where} is {tool!r:.80}. Give a function whose name has up to 128 letters, "
                "digits and _ - . / :"
            )
        if name in read:
            raise InputError(f"Two tools are named {name!r}. Give each its own name.")
        function = {key: value for key, value in function.items() if key != "type"}
        if tool.get("strict"):
            function["strict"] = True
        # Templates take these for granted.
        function["description"] = function.get("description") or ""
        function["parameters"] = _parameters(function, where)
        read[name] = {"type": "function", "function": function}
    return read


def _parameters(function: Message, where: str) -> Message:
    """A function's schema, under OpenAI's key or taken from Anthropic's or MCP's."""
    others = [function.pop(key, None) for key in ("input_schema", "inputSchema")]
    schema: Any = next(filter(None, [function.get("parameters"), *others]), {})
    schema = {"additionalProperties": True} if schema is True else schema
    if not isinstance(schema, dict):
        raise InputError(f"The parameters of {where} are {schema!r:.80}. Give an object's schema.")
    if schema == {"type": "object"}:  # Any object, whereas an empty `properties` means none.
        schema["additionalProperties"] = True
    schema.setdefault("type", "object")
    if not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema.setdefault("properties", {})
    return schema
