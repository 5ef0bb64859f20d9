"""Rearranges messages that a chat template would skip or refuse for their place.

A message is only ever joined to, or moved among, its neighbours between two of the assistant's
turns. So the prompt of an earlier request stays the start of a later one, and stays cached.

Whether a template needs a change is found by probing. A probe's `shape` has a letter for each
message: s is the system's, u the user's, a the assistant's answer and e an empty one, c a tool call
and w one with a text, t its result, and r a result that answers no call.
"""

import functools
import itertools
from collections.abc import Callable

from ..hookspecs import Message
from .messages import result_as_text, text_of

Shows = Callable[[str], bool]
"""Whether a template shows all messages, in order, for each of some shapes with spaces between."""

_LETTERS = {"system": "s", "user": "u", "assistant": "a", "tool": "t"}
_ROLES = {"s": "system", "u": "user", "t": "tool", "r": "tool"} | dict.fromkeys("aecw", "assistant")
_PROBES = {
    "uu": "uu uauu",
    "aa": "uaau",
    "ac": "uactau",
    "cu": "ucu",
    "tu": "uctu",
}
"""For neighbours that some templates do not take, the shapes that tell."""


def place_messages(messages: list[Message], shows: Shows, *, calls: bool) -> list[Message]:
    """The messages in an order that the template shows. `calls` is whether it has tool calls."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    late = "us usu usau uasu uas suasus" + (" uctsa ucts" if calls else "")
    placed: list[Message] = []
    for message in _results_first(messages[len(leading) :], shows):
        if message["role"] == "system" and not shows(late):
            message = {"role": "user", "content": f"System message: {text_of(message)}"}
            # A turn of the user's would make many templates drop the reasoning before it.
            if placed and placed[-1]["role"] in ("user", "tool"):
                placed[-1] = _joined(placed[-1], message)
                continue
        _append(placed, message, shows)
    if placed and _letter(placed[-1]) == "c" and not shows("uc"):
        _append(placed, {"role": "user", "content": ""}, shows)
    placed = _opened(leading, placed, shows, calls=calls)
    for message in placed[:-1]:
        if _letter(message) == "a" and not message["content"] and not shows("ueu"):
            message["content"] = " "
    return placed


def move_texts_off_calls(messages: list[Message]) -> None:
    """For a template that writes a call's text after its results, and ends the turn there.

    In the last turn, such a text joins the reasoning. Templates drop that of earlier turns, so
    there it goes to the start of the turn's last message.
    """
    turns = [list(run) for _, run in itertools.groupby(messages, lambda m: m["role"] == "user")]
    for turn in turns:
        replies = [message for message in turn if message["role"] == "assistant"]
        carried = []
        for message in replies:
            if "tool_calls" in message and (text := text_of(message)):
                message["content"] = ""
                if turn is turns[-1]:
                    message["reasoning_content"] = _paragraphs(
                        message.get("reasoning_content", ""), text
                    )
                else:
                    carried.append(text)
        if carried:
            replies[-1]["content"] = _paragraphs(*carried, text_of(replies[-1]))


def probe_messages(shape: str) -> tuple[list[Message], list[str]]:
    """A chat of a shape, and the texts that its prompt should have."""
    messages: list[Message] = []
    texts, unanswered = [], []
    for number, letter in enumerate(shape):
        text = f"probe{number:04}"  # Mistral's ids have nine characters.
        message: Message = {"role": _ROLES[letter], "content": "" if letter in "ce" else text}
        if letter in "cw":
            function = {"name": "probeT", "arguments": {"x": f"value{number}"}}
            message["tool_calls"] = [
                {"id": f"call{number:05}", "type": "function", "function": function}
            ]
            unanswered.append(f"call{number:05}")
        elif letter == "t":
            message |= {"tool_call_id": unanswered.pop(0), "name": "probeT"}
        elif letter == "r":
            message["tool_call_id"] = "unrelated"
        messages.append(message)
        texts += [f"value{number}"] if letter == "c" else [] if letter == "e" else [text]
    return messages, texts


def _results_first(messages: list[Message], shows: Shows) -> list[Message]:
    """Results directly follow their calls. One that has none becomes the user's text, if needed."""
    ordered: list[Message] = []
    turn: list[Message] = []
    for replies, group in itertools.groupby(messages, lambda one: one["role"] == "assistant"):
        if replies:
            turn = list(group)
            continue
        inputs, results, others = list(group), list[Message](), list[Message]()
        asked = {call["id"]: call for message in turn for call in message.get("tool_calls", ())}
        given = {message.get("tool_call_id") for message in inputs}
        unanswered = [call for name, call in asked.items() if name not in given]
        for message in inputs:
            if message["role"] != "tool":
                others.append(message)
            elif message["tool_call_id"] in asked:
                results.append(message)
            elif unanswered:  # Its id is wrong, so its order tells.
                results.append({"name": unanswered.pop(0)["function"]["name"]} | message)
            elif (turn or others) and shows("ur uara uaru uctr"):
                others.append(message)
            else:
                others.append(result_as_text(message))
        ordered += [*(_calls_last(turn, shows) if results else turn), *results, *others]
        turn = []
    return ordered + turn


def _calls_last(turn: list[Message], shows: Shows) -> list[Message]:
    """The assistant's messages, with all calls in the last if results could not follow them."""
    if not any("tool_calls" in message for message in turn[:-1]) or shows("ucctt ucatau"):
        return turn
    calls = functools.reduce(_joined, (message for message in turn if "tool_calls" in message))
    return [*(message for message in turn if "tool_calls" not in message), calls]


def _append(placed: list[Message], message: Message, shows: Shows) -> None:
    pair = "".join(map(_letter, [*placed[-1:], message]))
    if pair not in _PROBES or shows(_PROBES[pair]):
        placed.append(message)
    elif pair in ("cu", "tu"):
        placed += [{"role": "assistant", "content": ""}, message]
    elif pair == "ac" and not shows("uwt"):
        placed += [{"role": "user", "content": ""}, message]
    else:
        placed[-1] = _joined(placed[-1], message)


def _opened(
    leading: list[Message], rest: list[Message], shows: Shows, *, calls: bool
) -> list[Message]:
    """The whole chat, with a start that the template takes."""
    first = _letter(rest[0]) if rest else ""
    start = {"": "s", "a": "a au sau", "c": "cta scta"}.get(first)
    if start and not shows(start):
        rest, first = [{"role": "user", "content": ""}, *rest], "u"
    # Some show the system's message only with a last message of the user's.
    ending = "ct" if calls else "a" if rest and rest[-1]["role"] == "assistant" else ""
    if not leading or shows(f"su{ending}"):
        return leading + rest
    told = {"role": "user", "content": "\n\n".join(map(text_of, leading))}
    return [_joined(told, rest[0]), *rest[1:]] if first == "u" else [told, *rest]


def _letter(message: Message) -> str:
    return "c" if "tool_calls" in message else _LETTERS.get(message["role"], "?")


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    if isinstance(parts := first["content"], list):  # Some templates trim each part.
        last = parts[-1] | {"text": _paragraphs(parts[-1]["text"], text_of(second))}
        joined["content"] = [*parts[:-1], last]
    else:
        joined["content"] = _paragraphs(parts, text_of(second))
    if "reasoning_content" in joined:
        joined["reasoning_content"] = _paragraphs(
            *(m.get("reasoning_content", "") for m in (first, second))
        )
    if "tool_calls" in joined:
        joined["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined
