"""Presents the tools of several MCP servers as one list."""

import asyncio
import hashlib
import re
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import anyio

from ...errors import InputError, did_you_mean
from ...system.extras import require_extra
from ..http.errors import log
from .config import McpServer
from .connection import McpConnection, McpConnectionError

_SEPARATOR = "__"
_LONGEST_NAME = 128
_LIST_WAIT = 2.0
"""Seconds until `tools` answers without the servers that are slow."""


class Bridge:
    """Lists and calls the tools of all configured MCP servers."""

    def __init__(self, servers: Sequence[McpServer]) -> None:
        if servers:
            require_extra("mcp", "mcp", "--mcp-config")
        # A prefix has no underscore, so a name tells its server even while others are down.
        self._links: dict[str, McpConnection] = {}
        for server in servers:
            prefix = stem = re.sub(r"[^A-Za-z0-9]+", "-", server.name).strip("-")[:32] or "mcp"
            number = 1
            while prefix in self._links:
                number += 1
                prefix = f"{stem}-{number}"
            self._links[prefix] = McpConnection(server)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Connects in the background. Leaving ends the connections and the child processes."""
        if sys.version_info < (3, 11):
            asyncio.get_running_loop().set_exception_handler(_unless_a_child_left)
        for link in self._links.values():
            link.listing()
        try:
            yield
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.gather(*(link.close() for link in self._links.values()))

    async def tools(self) -> dict[str, Any]:
        """The tools that can be called now, and each server's state: ready, waiting or failed."""
        listings = {prefix: link.listing() for prefix, link in self._links.items()}
        if listings:
            await asyncio.wait(listings.values(), timeout=_LIST_WAIT)
        tools, servers = {}, []
        for prefix, listing in listings.items():
            server = self._links[prefix].server.name
            if not listing.done():
                servers.append({"name": server, "state": "waiting"})
            elif isinstance(found := listing.result(), str):
                servers.append({"name": server, "state": "failed", "error": found})
            else:
                servers.append({"name": server, "state": "ready"})
                for tool, details in found.items():
                    name = _public_name(prefix, tool)
                    tools[name] = {"name": name, "server": server, "tool": tool, **details}
        return {"tools": list(tools.values()), "servers": servers}

    async def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """The result's `content` as text, and `is_error`, which a server's failure also sets."""
        prefix = name.partition(_SEPARATOR)[0]
        if not (link := self._links.get(prefix)):
            raise InputError(f"There is no MCP tool {name!r:.140}. GET /mcp/tools lists them.")
        server = link.server.name
        try:
            # Listing first replaces a connection that died while idle, before anything is at stake.
            if isinstance(found := await asyncio.shield(link.listing()), str):
                raise McpConnectionError(found)
            tools = {_public_name(prefix, tool): tool for tool in found}
            if name not in tools:
                raise InputError(f"There is no MCP tool {name!r:.140}.{did_you_mean(name, tools)}")
            log.info("MCP call: server %r, tool %r", server, tools[name])
            return await link.call(tools[name], arguments)
        except McpConnectionError as error:
            # Not the reason: a server's message may quote the arguments.
            log.warning("MCP call failed: server %r, name %.140r", server, name)
            return {"content": f"The MCP server {server!r} failed: {error}", "is_error": True}


def _unless_a_child_left(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Python 3.10 would log a traceback for a child that ends before it has read its input."""
    if not isinstance(context.get("exception"), BrokenPipeError):
        loop.default_exception_handler(context)


def _public_name(prefix: str, tool: str) -> str:
    name = prefix + _SEPARATOR + tool
    safe = re.sub(r"[^A-Za-z0-9_.-]", "_", name)
    if safe == name and len(name) <= _LONGEST_NAME:
        return name
    digest = hashlib.sha256(tool.encode(errors="replace")).hexdigest()[:8]
    return f"{safe[: _LONGEST_NAME - len(digest) - 1]}-{digest}"
