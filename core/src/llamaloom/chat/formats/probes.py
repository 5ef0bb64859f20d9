"""Renders probe replies with a chat template, to see how its model would write them."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from ...errors import ChatTemplateError
from ...hookspecs import Message
from ..message_style import MessageStyle
from ..messages import as_json
from ..template import TemplateRenderer
from .affixes import atoms, split_prefix

QUESTION, TEXT, THOUGHT = "probeQuestion", "probeText", "probeThought"
NAMES, IDS = ("probe_one", "probe_two"), ("probeId01", "probeId02")  # Mistral's ids have nine.
ARGUMENTS = {"probe_a": "probeFirst", "probe_b": "probeSecond"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "x"} for key in ARGUMENTS},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "x", "parameters": SCHEMA}}
    for name in NAMES
]
_MAX_SECONDS = 2  # For all probes together. A published template takes some milliseconds.
_MAX_REPLY = 4000


class Prober:
    """Renders replies to one question. A reply that the template refuses is empty."""

    def __init__(
        self,
        template: TemplateRenderer,
        adapt: Callable[[Message], Message],
        ends: Collection[str],
        variables: Mapping[str, Any],
    ) -> None:
        """`ends` are the spellings of the tokens that end a reply."""
        self._template, self._adapt, self._ends = template, adapt, ends
        self._variables = {**variables, "tools": _TOOLS, "enable_thinking": True, "thinking": True}
        self._texts: dict[tuple[MessageStyle, str], str] = {}
        self._deadline = time.thread_time() + _MAX_SECONDS
        self.style = MessageStyle()
        self.no_content: str | None = ""
        """The content of a message that has only calls."""
        self.prompt = self._render([])
        """What follows the question when a reply is due."""

    def reply(
        self,
        *,
        thought: bool = False,
        text: bool = False,
        calls: int = 0,
        arguments: Mapping[str, Any] = ARGUMENTS,
        answered: bool = False,
    ) -> str:
        """What the model would write after the part of `prompt` that the rendering has too."""
        return self.split_reply(thought, text, calls, arguments, answered)[1]

    def split_reply(
        self,
        thought: bool,
        text: bool,
        calls: int,
        arguments: Mapping[str, Any] = ARGUMENTS,
        answered: bool = False,
    ) -> tuple[str, str]:
        """That part of `prompt`, and the reply."""
        message: Message = {"role": "assistant", "content": TEXT if text else self.no_content}
        if thought:
            message["reasoning_content"] = THOUGHT
        made = list(zip(NAMES, IDS, strict=True))[:calls]
        if made:
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for name, id in made
            ]
        results = [
            {"role": "tool", "tool_call_id": id, "name": name, "content": "x"}
            for name, id in made * answered
        ]
        messages = [self._adapt(one) for one in (message, *results)]
        shared, reply = split_prefix(self._render(messages), self.prompt)
        ends = list(self._ends)
        unshared = atoms(split_prefix(self.prompt, shared)[1])
        if shared and unshared[1:] and reply.startswith(header := unshared[-1][0]):
            # The prompt has a turn of instructions first, which may follow the reply too.
            reply = reply.removeprefix(header)
            ends.append(atoms(shared)[-1][0])
        last = max(reply.rfind("probe"), 0)
        cuts = [cut for end in ends if (cut := reply.find(end, last)) >= 0]
        return shared, reply[: min(cuts, default=None)]

    def _render(self, replies: Sequence[Message]) -> str:
        key = self.style, as_json(replies)
        if key not in self._texts and time.thread_time() < self._deadline:
            try:
                text = self._template.styled(self.style).render(
                    [{"role": "user", "content": QUESTION}, *replies],
                    add_generation_prompt=not replies,
                    **self._variables,
                )
            except ChatTemplateError:
                text = ""
            self._texts[key] = text.partition(QUESTION)[2][:_MAX_REPLY]
        return self._texts.get(key, "")
