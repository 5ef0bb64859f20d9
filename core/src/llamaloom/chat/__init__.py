"""Chats to prompts, through a model's own template."""

from .template import ChatTemplate

__all__ = ["ChatTemplate"]
