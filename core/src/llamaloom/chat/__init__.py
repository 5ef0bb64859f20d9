"""Chats to prompts through a model's own template, and replies back to messages."""

from .template import ChatTemplate
from .turn import Chat

__all__ = ["Chat", "ChatTemplate"]
