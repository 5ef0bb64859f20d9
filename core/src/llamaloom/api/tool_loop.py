"""The loop that runs a model's tool calls, and gives it their results."""

import inspect
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from ..config.validation import describe
from ..engine.results import Completion
from ..errors import InputError, warn
from .input_processor import listed, with_images
from .params import Settings, listed_images

_Step = Callable[[], Any]


@dataclass(frozen=True)
class ToolRun(Completion):
    """The last answer of a tool loop, with the conversation that led to it."""

    messages: list[Any] = field(default_factory=list)
    """The caller's messages, each call and its result, and this answer."""


def tool_loop(
    chat: Callable[..., Any], given: Any, options: Settings, max_rounds: int
) -> Generator[_Step, Any, ToolRun]:
    """Yield each chat request and each tool call, for `run` or `arun` to make and send back."""
    from ..chat.function_tools import FunctionTool

    if not isinstance(max_rounds, int) or max_rounds < 1:
        raise InputError(f"max_rounds is {max_rounds!r:.40}. Give a whole number, at least 1.")
    chats, single = listed(given, chat=True)
    if not single or options.get("n") is not None or options.get("stream"):
        raise InputError("A tool loop takes one chat, and neither n nor stream.")
    functions = options.get("tools")
    if not (isinstance(functions, list | tuple) and functions):
        raise InputError(f"tools is {functions!r:.60}. Give a list of the functions to run.")
    for index, function in enumerate(functions):
        if not inspect.isroutine(function):
            raise InputError(f"tools[{index}] is {function!r:.60}. Give a function to run.")
    tools = list(map(FunctionTool, functions))
    by_name = {tool.name: tool for tool in tools}
    options = {**options, "tools": [tool.definition for tool in tools]}
    messages = with_images(chats[0], listed_images(options.pop("images", None)))
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]

    answer: Completion = yield partial(chat, messages, **options)
    # These were meant for the first reply. A forced call in each would never end.
    for name in "tool_choice", "function_call", "continue_final_message":
        options.pop(name, None)
    for rounds_left in reversed(range(max_rounds)):
        if answer.finish_reason != "tool_calls":  # A call that was cut off is never run.
            break
        messages.append(answer.message)
        for call in answer.tool_calls:
            tool = by_name[call.name]  # The grammar allows no other name.
            try:
                keywords = tool.keywords(call.arguments)
            except ValidationError as error:
                result = f"Error: invalid arguments: {describe(error)}."
            else:
                result = yield partial(tool.function, **keywords)
            content = result if isinstance(result, str) else to_json(result, fallback=str).decode()
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
        if not rounds_left:
            message = f"max_rounds={max_rounds} is used up, so the model must answer without tools."
            warn(message, stacklevel=5)
            options["tool_choice"] = "none"
        answer = yield partial(chat, messages, **options)
    return ToolRun(**vars(answer), messages=[*messages, answer.message])


def run(steps: Generator[_Step, Any, ToolRun]) -> ToolRun:
    result = None
    while not isinstance(step := _advance(steps, result), ToolRun):
        if inspect.iscoroutine(result := step()):
            result.close()
            raise InputError(f"The tool {result.__name__} is async. Use arun_tools.")
    return step


async def arun(steps: Generator[_Step, Any, ToolRun]) -> ToolRun:
    """A plain function runs in a thread, so that it does not hold up the event loop."""
    import asyncio

    result = None
    while not isinstance(step := _advance(steps, result), ToolRun):
        result = step() if inspect.iscoroutinefunction(step) else await asyncio.to_thread(step)
        if isinstance(result, Awaitable):
            result = await result
    return step


def _advance(steps: Generator[_Step, Any, ToolRun], result: Any) -> _Step | ToolRun:
    try:
        return steps.send(result)
    except StopIteration as end:
        answer: ToolRun = end.value
        return answer
