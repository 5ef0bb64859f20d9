"""ggml's RPC protocol, as far as a relay must know it.

A request is a command byte, a 64-bit size and that many bytes. An answer is a size and the bytes.
"""

import contextlib
import socket
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..errors import InputError, PluginError
from ..ggml.rpc import PROTOCOL

VERSION = (10, 0, 2)
"""The last number changes with the numbering of ggml's operations, so all three must agree."""
DEFAULT_PORT = 50052
ALLOCATE, ALIGNMENT, LARGEST, BASE, FREE, CLEAR, WRITE, WRITE_BY_HASH, READ = range(9)
COPY, COMPUTE, MEMORY, INITIALIZE, ALLOCATION_SIZE, HELLO, DEVICE_COUNT, RECOMPUTE = range(9, 17)
MEMSET, WRITE_2D, READ_2D, COMM_INIT = range(17, 21)
"""COMM_INIT would have servers listen on every interface and connect to each other, past the
relays. Both relays decline it, so the two commands that may follow it are unknown here."""
FLASHES = 255
"""The relays' own command: whether a device has flash attention for a `FlashShape`. ggml's client
claims that it has every operation, and some backends would ignore row lists."""
FLASH_QUESTION = struct.Struct("<9I")
"""The device, and then the shape."""
LARGE = {WRITE, WRITE_2D, COMPUTE}
UNANSWERED = LARGE | {RECOMPUTE, FREE, CLEAR, INITIALIZE, MEMSET}
ANSWER_SIZES = {
    **dict.fromkeys((WRITE_BY_HASH, COPY, COMM_INIT, FLASHES), 1),
    DEVICE_COUNT: 4,
    **dict.fromkeys((ALIGNMENT, LARGEST, BASE, ALLOCATION_SIZE), 8),
    **dict.fromkeys((ALLOCATE, MEMORY), 16),
}
NO_CAPABILITIES = bytes(24)
"""What each side sends with HELLO to stay on TCP."""
YES, NO = b"\1", b"\0"
TENSOR_BYTES = 296
"""The size of a tensor's description, with which the body of a read or a write starts."""
WRITE_START_BYTES = TENSOR_BYTES + 9
"""What precedes the data of WRITE: the tensor, whether its hash was offered, and an offset."""
ALLOCATION, PAIR = struct.Struct("<IQ"), struct.Struct("<QQ")
"""The body of ALLOCATE: a device and a size. And two numbers, as in its answer."""

_HEADER, _SIZE = struct.Struct("<BQ"), struct.Struct("<Q")
_PIECE_BYTES = 1 << 20
_START_SECONDS = 120
_MAX_SMALL_BYTES = 1 << 16
# A machine that goes silent counts as lost after about half a minute, or one if data is under way.
_LIVENESS = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_LIVENESS |= {"TCP_USER_TIMEOUT": 60_000}


class Address(NamedTuple):
    """An RPC worker's host and port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not (host and port.isascii() and port.isdigit() and 0 < int(port[:6]) < 1 << 16):
            raise InputError(
                f"{text!r:.80} is not a worker's address. Give host:port, as in "
                f"192.168.1.10:{DEFAULT_PORT}."
            )
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Connection:
    """A socket that speaks ggml's RPC. Methods raise OSError if the peer is gone or misbehaves."""

    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _LIVENESS.items():
            if hasattr(socket, name):
                peer.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def next_request(self) -> tuple[int, int]:
        """The next request's command, and the size of its body."""
        command, size = _HEADER.unpack(self.receive(_HEADER.size))
        if COMM_INIT < command < FLASHES or (command not in LARGE and size > _MAX_SMALL_BYTES):
            raise OSError("it does not speak ggml's RPC protocol")
        return command, size

    def tell(self, command: int, body: bytes) -> None:
        self.socket.sendall(header(command, len(body)) + body)

    def stream(self, command: int, size: int, start: bytes, pieces: Iterable[bytes]) -> None:
        """Send a request whose body of this size is `start` and then the pieces."""
        self.socket.sendall(header(command, size) + start)
        for piece in pieces:
            self.socket.sendall(piece)

    def ask(self, command: int, body: bytes = b"") -> bytes:
        self.tell(command, body)
        [size] = _SIZE.unpack(self.receive(_SIZE.size))
        if size != answer_size(command, body):
            raise OSError("its answer is not in ggml's RPC protocol")
        return self.receive(size)

    def answer(self, body: bytes) -> None:
        self.socket.sendall(_SIZE.pack(len(body)) + body)

    def receive(self, size: int) -> bytes:
        return b"".join(self.pieces(size))

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self.socket.recv(min(size, _PIECE_BYTES))):
                raise ConnectionError("the connection was closed")
            size -= len(piece)
            yield piece

    def close(self) -> None:
        self.socket.close()


def unused_address() -> Address:
    """One on loopback for ggml's server, which cannot tell which port it was given."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Address(*probe.getsockname())


def await_server(address: Address, alive: Callable[[], bool] = lambda: True) -> Connection:
    """Connect to a server that is starting."""
    deadline = time.monotonic() + _START_SECONDS
    while alive() and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError):
            return Connection(socket.create_connection(address))
        time.sleep(0.02)
    raise OSError("ggml's server did not start")


def check_ggml() -> None:
    """Refuse a ggml with another RPC version, which would abort at the greeting."""
    if PROTOCOL != VERSION:
        raise PluginError(
            f"This build's ggml speaks RPC {spelled(PROTOCOL)}, and llamaloom's relays speak "
            f"{spelled(VERSION)}. Install it again with the pinned ggml."
        )


def spelled(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def header(command: int, size: int) -> bytes:
    return _HEADER.pack(command, size)


def answer_size(command: int, body: bytes) -> int:
    if command == READ:
        return int.from_bytes(body[-8:], "little")
    if command == READ_2D:
        size, count, _ = struct.unpack("<QQQ", body[-24:])
        return int(size * count)
    return len(greeting(hashes=False)) if command == HELLO else ANSWER_SIZES[command]


def greeting(*, hashes: bool, relay: bool = False) -> bytes:
    """The answer to HELLO. With `hashes`, the client tries WRITE_BY_HASH for large weights.

    A worker's `relay` says so, because ggml's own server does not know FLASHES.
    """
    return bytes([*VERSION, hashes | relay << 7]) + NO_CAPABILITIES


def is_relay(greeting: bytes) -> bool:
    return bool(greeting[3] >> 7)


def wants_hashes(greeting: bytes) -> bool:
    return bool(greeting[3] & 1)


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).rstrip(".")
