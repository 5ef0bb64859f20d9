"""Everything that touches the `mcp` SDK, which takes a second to import."""

import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from .config import McpServer


class Session:
    """An open connection, in plain values."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def tools(self) -> dict[str, dict[str, Any]]:
        """Each tool's description and parameters, by its name."""
        found = {}
        cursor = None
        while True:
            page = await self._client.list_tools(cursor=cursor, cache_mode="refresh")
            for tool in page.tools:
                found[tool.name] = {
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                }
            if not (cursor := page.next_cursor):
                return found

    async def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        result = await self._client.call_tool(tool, arguments)
        parts = [_as_text(block) for block in result.content]
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        return {"content": "\n".join(parts), "is_error": result.is_error}


@asynccontextmanager
async def connect(server: McpServer) -> AsyncIterator[Session]:
    # Longer than the link's own limit, which gives the better message.
    patience = server.timeout + 300
    async with AsyncExitStack() as stack:
        if server.transport == "stdio":
            transport = stdio_client(
                StdioServerParameters(
                    command=server.command, args=list(server.args), env=server.env, cwd=server.cwd
                )
            )
        elif server.transport == "sse":
            transport = sse_client(
                server.url, headers=server.headers, timeout=patience, sse_read_timeout=patience
            )
        else:
            http = httpx2.AsyncClient(headers=server.headers, timeout=patience)
            await stack.enter_async_context(http)
            transport = streamable_http_client(server.url, http_client=http)
        yield Session(await stack.enter_async_context(Client(transport)))


def _as_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[resource {block.name}: {block.uri}]"
    if isinstance(block, types.EmbeddedResource):
        if isinstance(block.resource, types.TextResourceContents):
            return block.resource.text
        return f"[binary resource {block.resource.uri} left out: only text is supported]"
    return f"[{block.mime_type} left out: only text is supported]"
