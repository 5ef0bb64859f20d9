"""Lets the chat page use the tools of MCP servers."""

from .bridge import Bridge
from .config import read_config

__all__ = ["Bridge", "read_config"]
