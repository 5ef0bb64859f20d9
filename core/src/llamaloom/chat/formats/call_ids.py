"""Puts the ids that a model wrote in its calls back into the next prompt.

A model may repeat an id, and clients need unique ones. So a client gets nine random characters,
then `_` and what the model wrote.
"""

import re

from ...hookspecs import ChatFormat, Message

_OURS = re.compile(r"[A-Za-z0-9]{9}_([\w-]{1,40})", re.ASCII)


def restore_call_ids(messages: list[Message], form: type[ChatFormat]) -> None:
    """Give calls and their results the ids that the format's template should show."""
    if form.call_id == "@id" and not any("@id" in call for call in form.calls):
        return
    restored: dict[str, str] = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            ours = _OURS.fullmatch(given := call["id"])
            values: dict[str, str] = {
                "@name": call["function"]["name"],
                "@id": ours[1] if ours else given,
                "@index": ours[1] if ours and ours[1].isdigit() else str(count),
            }
            parts = re.split("(@name|@id|@index)", form.call_id)
            call["id"] = restored[given] = "".join(values.get(part, part) for part in parts)
            count += 1
        if (answered := message.get("tool_call_id")) in restored:
            message["tool_call_id"] = restored[answered]
