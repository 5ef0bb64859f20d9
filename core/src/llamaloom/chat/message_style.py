"""The ways in which templates want an assistant's message to differ from OpenAI's."""

from dataclasses import dataclass

from ..hookspecs import Message
from .messages import as_json

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class MessageStyle:
    """How one template wants an assistant's message. The default changes nothing."""

    reasoning_key: str = REASONING_KEYS[0]
    reasoning_as_part: bool = False
    """Whether the reasoning is a part of the content, of the type "thinking"."""
    needs_reasoning: bool = False
    """Whether it refuses a message without that key."""
    arguments_as_text: bool = False

    def apply(self, message: Message) -> None:
        if message["role"] != "assistant":
            return
        if reasoning := message.get("reasoning_content"):
            message[self.reasoning_key] = reasoning
            if self.reasoning_as_part:
                parts = message.get("content") or []
                if isinstance(parts, str):
                    parts = [{"type": "text", "text": parts}]
                message["content"] = [{"type": "thinking", "thinking": reasoning}, *parts]
        if self.needs_reasoning:
            message.setdefault(self.reasoning_key, "")
        if self.arguments_as_text:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = as_json(call["function"]["arguments"])
