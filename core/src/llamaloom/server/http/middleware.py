"""What every request goes through: admission, limits, cancellation, errors and the log."""

import asyncio
import logging
import math
import os
import time
from collections import Counter
from collections.abc import Awaitable

import anyio
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..registry import ModelLease
from ..state import ServerState
from . import notes
from .context import Json, RequestContext, parse
from .errors import ClientDisconnected, HTTPError, as_http_error, log

_HEALTH = ("/health", "/v1/health")
_CHANGING = ("/lora-adapters", "/models/", "/slots/", "/api/pull", "/api/delete")
_CLIENT_CLOSED = 499  # As nginx logs a client that left.
_PARSED_IN_PLACE = 1 << 16
MAX_BODIES = 32
"""The open requests of one key may together be this many times --max-body."""


class RequestMiddleware:
    """The ASGI middleware that admits a request, reads its body and reports its errors."""

    def __init__(self, app: ASGIApp, server: ServerState) -> None:
        self._app, self._server = app, server
        self._held: Counter[str] = Counter()  # The bytes of each key's open requests.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, reply = time.perf_counter(), _Reply(send, self._server.options.timeout)
        notes.current.set(reply.notes)
        try:
            await self._serve(scope, receive, reply)
        except ClientDisconnected:
            reply.status = _CLIENT_CLOSED
        except asyncio.CancelledError:  # The time to drain is over.
            await reply.refuse(HTTPError(503, "The server is shutting down."), scope, receive)
        except Exception as error:
            await reply.refuse(as_http_error(error), scope, receive)
        # The path as it was sent, and the query, might hold a key or a prompt.
        route, seconds = getattr(scope.get("route"), "path", "-"), time.perf_counter() - started
        self._server.metrics.responded(route, reply.status, seconds)
        level = logging.DEBUG if scope["method"] == "GET" and route != "-" else logging.INFO
        client = (scope.get("client") or ["-"])[0]
        facts = client, scope["method"], route, reply.status, seconds, reply.id
        log.log(level, "%s %.8s %s %d %.3f s %s", *facts)
        return None

    async def _serve(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        server, headers = self._server, Headers(scope=scope)
        prefix, path = server.options.api_prefix, scope["path"]
        server.sites.check_host(headers)
        if prefix and path == prefix:
            return await RedirectResponse(prefix + "/")(scope, receive, reply.send)
        if path not in _HEALTH and not path.startswith(prefix + "/"):
            raise HTTPError(404, f"The routes of this server are under {prefix}/.")
        scope["path"] = path = path if path in _HEALTH else path.removeprefix(prefix)
        page = scope["method"] in ("GET", "HEAD") and (path == "/" or path.startswith("/page/"))
        if not page and (origin := server.sites.check_origin(headers)):
            reply.headers |= {
                "Access-Control-Allow-Origin": origin,
                "Access-Control-Expose-Headers": "*",
                "Vary": "Origin",
            }
            if scope["method"] == "OPTIONS":
                return await _preflight(headers)(scope, receive, reply.send)
        scope["context"] = ctx = RequestContext(server, "", reply.lease)
        if not (page or path in _HEALTH):
            ctx.caller = server.keys.identify(headers)
            server.keys.count(ctx.caller)
        if server.replica and scope["method"] != "GET" and path.startswith(_CHANGING):
            raise HTTPError(
                501, "It would change only one of the replicas. Restart with new flags."
            )
        connection = scope.get("state", {}).get("connection")  # A replica's are Ray's.
        with ctx.cleanup:
            try:
                with anyio.fail_after(server.options.timeout):
                    body = await self._read(headers, receive, ctx)
            except TimeoutError:
                raise HTTPError(408, "The body did not arrive in time.") from None
            if connection and path not in _HEALTH:
                busy = connection.busy(ctx.caller, shared=server.keys.several)
                ctx.cleanup.enter_context(busy)
            return await _until_disconnected(self._route(scope, body, reply), receive)

    async def _read(self, headers: Headers, receive: Receive, ctx: RequestContext) -> bytes:
        limit, body = self._server.options.max_body, bytearray()
        if headers.get("content-encoding", "identity").lower() != "identity":
            raise HTTPError(415, "Compressed bodies are not supported. Send plain JSON.")
        held, caller, size = self._held, ctx.caller, 0
        ctx.cleanup.callback(lambda: held.subtract({caller: size}))  # As it is by then.
        while max(size, int(headers.get("content-length", 0))) <= limit << 20:
            if (message := await receive())["type"] != "http.request":
                raise ClientDisconnected
            body += message.get("body", b"")
            held[caller], size = held[caller] + len(body) - size, len(body)
            if size > _PARSED_IN_PLACE and held[caller] > MAX_BODIES * limit << 20:
                raise HTTPError(
                    503, f"Your open requests hold over {MAX_BODIES * limit} MiB. Try again."
                )
            if not message.get("more_body") and size <= limit << 20:
                return bytes(body)
        raise HTTPError(413, f"The body is larger than {limit} MiB. See --max-body.")

    async def _route(self, scope: Scope, body: bytes, reply: "_Reply") -> None:
        if body and scope["method"] in ("POST", "DELETE"):
            small = len(body) < _PARSED_IN_PLACE
            scope["context"].json = parse(body) if small else await asyncio.to_thread(parse, body)
            # `curl -d` calls it a form. Other sites' forms are refused by their Origin.
            MutableHeaders(scope=scope)["content-type"] = "application/json"

        # A later call waits for a disconnect, and that cancels the route.
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        await self._app(scope, messages.get, reply.send)


class _Reply:
    def __init__(self, send: Send, timeout: float) -> None:
        self._send, self._timeout = send, timeout
        self.status = 0
        self.id = f"req_{os.urandom(8).hex()}"
        self.headers = {"X-Content-Type-Options": "nosniff", "X-Request-Id": self.id}
        self.notes: list[str] = []
        self.lease = ModelLease()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            MutableHeaders(scope=message).update(self.headers)
            if self.notes:
                message["headers"].append((notes.HEADER, notes.as_header(self.notes)))
        self.lease.sending_since = time.monotonic()
        try:
            with anyio.fail_after(self._timeout):  # asyncio.wait_for can swallow a cancellation.
                await self._send(message)
        except TimeoutError:
            raise ClientDisconnected from None
        finally:
            self.lease.sending_since = math.inf

    async def refuse(self, error: HTTPError, scope: Scope, receive: Receive) -> None:
        if not self.status:
            body = error.body(scope["path"])
            await Json(body, error.status, error.headers)(scope, receive, self.send)


async def _until_disconnected(work: Awaitable[None], receive: Receive) -> None:
    """After the body, all that a client can still send is that it has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        working.cancel()
        await asyncio.wait((working,))
    if working.cancelled():
        raise ClientDisconnected
    working.result()


def _preflight(headers: Headers) -> Response:
    allowed = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": headers.get("access-control-request-headers", "*"),
        "Access-Control-Max-Age": "600",
    }
    return Response(status_code=204, headers=allowed)
