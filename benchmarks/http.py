"""Starts a server, and calls it with little work: the client shares the cores with it."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

OURS = [sys.executable, "-m", "llamaloom", "serve"]


@dataclass
class Reply:
    sent: float
    parts: list[tuple[float, bytes]] = field(default_factory=list)
    """With the time at which each arrived."""

    @property
    def data(self) -> bytes:
        return b"".join(part for _, part in self.parts)

    @property
    def status(self) -> int:
        return int(self.data.split(None, 2)[1])

    @property
    def body(self) -> bytes:
        return self.data.partition(b"\r\n\r\n")[2]

    def events(self) -> list[Any]:
        """Those of a stream. Both servers end their chunks between events."""
        lines = self.body.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]


@dataclass
class Address:
    port: int

    async def call(self, path: str, body: Any = None, *, patience: float | None = None) -> Reply:
        """It hangs up after `patience` seconds."""
        data = (
            b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        )
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Connection: close\r\nContent-Length: {len(data)}\r\n\r\n"
        reply = Reply(time.perf_counter())
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)

        async def read() -> None:
            while part := await reader.read(1 << 20):
                reply.parts.append((time.perf_counter(), part))

        with contextlib.closing(writer), contextlib.suppress(asyncio.TimeoutError):
            writer.write(head.encode() + data)
            await asyncio.wait_for(read(), patience)
        return reply

    async def metric(self, name: str) -> float:
        lines = (await self.call("/metrics")).body.decode().splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name + " "))


@contextlib.asynccontextmanager
async def serving(command: Sequence[str], *flags: object) -> AsyncIterator[Address]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = Address(free.getsockname()[1])
    words = [*command, *map(str, flags), "--host", "127.0.0.1", "--port", str(address.port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                await asyncio.sleep(0.1)
                with contextlib.suppress(ConnectionError):
                    if (await address.call("/health")).status == 200:
                        break
            else:
                raise SystemExit(f"This did not start: {' '.join(words)}")
            yield address
        finally:
            process.terminate()
