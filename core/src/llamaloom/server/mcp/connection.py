"""The connection to one MCP server, made again whenever it is found broken."""

import asyncio
import importlib
import math
from typing import TYPE_CHECKING, Any

import anyio

from ...errors import LlamaloomError, did_you_mean
from ..http.errors import log
from .config import McpServer

if TYPE_CHECKING:
    from .sdk import Session

Tools = dict[str, dict[str, Any]]


class McpConnectionError(LlamaloomError):
    """An MCP server that cannot be reached, or did not answer."""


class McpConnection:
    """A connection to one MCP server, which reconnects when it is broken."""

    def __init__(self, server: McpServer) -> None:
        self.server = server
        self._session: Session | None = None
        self._listing: asyncio.Task[Tools | str] | None = None
        self._holder: tuple[asyncio.Task[None], anyio.CancelScope] | None = None

    def listing(self) -> "asyncio.Task[Tools | str]":
        """The allowed tools, or why there are none. It is shared: callers must not cancel it."""
        if self._listing is None or self._listing.done():
            self._listing = asyncio.create_task(self._list())
        return self._listing

    async def call(self, tool: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Never repeats a call, since one that failed may have had its effect."""
        if self._session is None:
            raise McpConnectionError("the connection was lost")
        try:
            with anyio.fail_after(self.server.timeout):
                return await self._session.call(tool, arguments)
        except Exception as error:
            raise McpConnectionError(self._explain(error)) from None

    async def close(self) -> None:
        if self._listing:
            self._listing.cancel()
            await asyncio.wait([self._listing])
        await self._disconnect()

    async def _list(self) -> Tools | str:
        if self._session:
            try:
                return await self._allowed(self._session)
            except Exception as error:
                log.warning("MCP server %r: %s", self.server.name, self._explain(error))
        await self._disconnect()
        try:
            tools = await self._allowed(await self._connect())
        except Exception as error:
            reason = self._explain(error)
            log.warning("MCP server %r is not available: %s", self.server.name, reason)
            return reason
        log.info("MCP server %r offers %d tools", self.server.name, len(tools))
        return tools

    async def _allowed(self, session: "Session") -> Tools:
        with anyio.fail_after(self.server.timeout):
            tools = await session.tools()
        if self.server.tools is None:
            return tools
        for name in self.server.tools:
            if name not in tools:
                hint = did_you_mean(name, tools)
                log.warning("MCP server %r has no tool %r.%s", self.server.name, name, hint)
        return {name: tool for name, tool in tools.items() if name in self.server.tools}

    async def _connect(self) -> "Session":
        # On a thread, so that answers keep streaming meanwhile.
        await asyncio.to_thread(importlib.import_module, f"{__package__}.sdk")
        opened: asyncio.Future[Session] = asyncio.get_running_loop().create_future()
        scope = anyio.CancelScope(deadline=anyio.current_time() + self.server.timeout)
        self._holder = asyncio.create_task(self._hold(scope, opened)), scope
        return await opened

    async def _hold(self, scope: anyio.CancelScope, opened: "asyncio.Future[Session]") -> None:
        """The SDK's contexts must end in the task that entered them, and raise in it on failure.

        Only the scope may end this task: the SDK's clean-up of a child process is shielded from
        that, but not from `Task.cancel`.
        """
        from .sdk import connect

        failure: Exception = TimeoutError()
        try:
            with scope:
                async with connect(self.server) as session:
                    scope.deadline = math.inf
                    self._session = session
                    opened.set_result(session)
                    await anyio.sleep_forever()
        except Exception as error:
            failure = error
        finally:
            self._session = None
        if not opened.done():
            opened.set_exception(failure)

    async def _disconnect(self) -> None:
        if self._holder:
            task, scope = self._holder
            scope.cancel()
            await asyncio.wait([task])

    def _explain(self, error: BaseException) -> str:
        while inner := getattr(error, "exceptions", None):
            error = inner[0]
        if isinstance(error, TimeoutError):
            return f"no answer in {self.server.timeout:g} s (the server's timeout setting)"
        if response := getattr(error, "response", None):
            # The error's own text quotes the URL, which may hold a token.
            return f"HTTP status {response.status_code}"
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror} (the server's command or cwd setting)"
        return str(error) or type(error).__name__
