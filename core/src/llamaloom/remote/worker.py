"""The RPC worker, which serves this machine's devices to clients within a memory budget."""

import contextlib
import socket
import struct
import subprocess
import threading
from collections import Counter
from collections.abc import Callable, Sequence

from ..errors import ComputeError
from ..ggml.probes import FlashShape
from . import protocol
from .protocol import ALLOCATION, PAIR, Address, Connection
from .weight_cache import CachedWrites, WeightCache

_MAX_CLIENTS = 8
_HELLO_SECONDS, _LEAVING_SECONDS, _DYING_SECONDS = 10, 2, 0.02


class _Server:
    """ggml's server, in a process that ends when its standard input does."""

    def __init__(self, command: Sequence[str]) -> None:
        self._address = protocol.unused_address()
        self._process = subprocess.Popen(
            [*command, str(self._address)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the worker.
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def status(self, seconds: float) -> int | None:
        """The exit status, or None if it is still running after so long."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(seconds)
        return None

    def connect(self) -> Connection:
        """Greet the server. One that does not answer is ended."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.close)
            server = protocol.await_server(self._address, lambda: self.alive)
            undo.callback(server.close)
            server.ask(protocol.HELLO, protocol.NO_CAPABILITIES)
            undo.pop_all()
        return server

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


class RpcWorker:
    """The server's relay. Each client gets its own ggml server, so one crash spares the others.

    `command` starts a server on the endpoint that is added to it. `limit` is the most bytes that
    all clients may have on each device. `free` gives a device's free bytes where ggml's are wrong.
    `flashes` says whether a device has flash attention for a shape.
    """

    def __init__(
        self,
        address: Address,
        command: Sequence[str],
        *,
        limit: int | None,
        cache: WeightCache | None,
        free: Callable[[int], int | None],
        flashes: Callable[[int, FlashShape], bool],
        report: Callable[[str], None],
    ) -> None:
        try:
            family, *_, where = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
            self._listener = socket.create_server(where, family=family)
        except (OSError, ValueError) as error:
            raise ComputeError(
                f"The worker cannot listen on {address}: {protocol.reason(error)}. "
                "Choose another --host or --port."
            ) from None
        self.address = Address(*self._listener.getsockname()[:2])
        self._command, self._limit, self._free, self._report = command, limit, free, report
        self._flashes = flashes
        self._cache = cache
        self._lock = threading.Lock()
        self._used: Counter[int] = Counter()  # Bytes, by device.
        self._places = threading.Semaphore(_MAX_CLIENTS)
        self._spare: _Server | None = _Server(command)  # Starting one takes a second or so.

    def serve(self) -> None:
        """Accept clients until interrupted."""
        self._listener.settimeout(0.5)  # On Windows, Ctrl-C does not end a wait.
        while True:
            with contextlib.suppress(TimeoutError, ConnectionError):
                peer, origin = self._listener.accept()
                arguments = peer, Address(*origin[:2])
                threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def close(self) -> None:
        self._listener.close()
        if self._spare:
            self._spare.close()

    def _attend(self, peer: socket.socket, origin: Address) -> None:
        with peer, contextlib.ExitStack() as session:
            try:
                peer.settimeout(_HELLO_SECONDS)
                client = Connection(peer)
                command, size = client.next_request()
                if command != protocol.HELLO:
                    raise OSError("it did not start with a greeting")
                client.receive(size)
                peer.settimeout(None)
                # A client that has just left may still hold its place.
                if not self._places.acquire(timeout=_LEAVING_SECONDS):
                    raise OSError(f"{_MAX_CLIENTS} clients are being served already")
                session.callback(self._places.release)
                process, server = self._connect_server()
                session.callback(self._give_back, process)
                session.callback(server.close)
                buffers: dict[bytes, tuple[int, int]] = {}  # Device and size, by pointer.
                session.callback(self._release, buffers)
                writes = CachedWrites(self._cache, server) if self._cache else None
                client.answer(protocol.greeting(hashes=bool(writes), relay=True))
                self._report(f"{origin} connected")
                while True:
                    self._relay(client, server, buffers, writes)
            except (OSError, struct.error) as error:
                cause = protocol.reason(error)
        self._report(f"{origin} left: {cause}")

    def _relay(
        self,
        client: Connection,
        server: Connection,
        buffers: dict[bytes, tuple[int, int]],
        writes: CachedWrites | None,
    ) -> None:
        command, size = client.next_request()
        if command == protocol.WRITE and writes:
            writes.write(client, size)
            return
        if command in protocol.LARGE:
            server.stream(command, size, b"", client.pieces(size))
            return
        body = client.receive(size)
        if command in protocol.UNANSWERED:
            server.tell(command, body)
            if command == protocol.FREE and body in buffers:
                server.ask(protocol.DEVICE_COUNT)  # Only then is the memory free for others.
                self._release({body: buffers.pop(body)})
        elif command == protocol.ALLOCATE:
            client.answer(self._allocate(server, body, buffers))
        elif command == protocol.MEMORY:
            free, total = PAIR.unpack(server.ask(command, body))
            client.answer(self._room(int.from_bytes(body, "little"), free, total))
        elif command == protocol.WRITE_BY_HASH and writes:
            client.answer(protocol.YES if writes.write_by_hash(body) else protocol.NO)
        elif command == protocol.COMM_INIT:
            client.answer(protocol.NO)
        elif command == protocol.FLASHES:
            device, *fields = protocol.FLASH_QUESTION.unpack(body)
            runs = self._flashes(device, FlashShape(*fields))
            client.answer(protocol.YES if runs else protocol.NO)
        else:
            client.answer(server.ask(command, body))

    def _allocate(
        self, server: Connection, body: bytes, buffers: dict[bytes, tuple[int, int]]
    ) -> bytes:
        device, size = ALLOCATION.unpack(body)
        with self._lock:
            if self._limit is not None and self._used[device] + size > self._limit:
                self._report(f"refused {size >> 20:,} MiB more, which --mem does not allow")
                return PAIR.pack(0, 0)
            self._used[device] += size
        buffers[b""] = device, size  # Released with the others if the server fails now.
        answer = server.ask(protocol.ALLOCATE, body)
        if PAIR.unpack(answer)[0]:
            buffers[answer[:8]] = buffers.pop(b"")
        else:
            self._release({b"": buffers.pop(b"")})
        return answer

    def _release(self, buffers: dict[bytes, tuple[int, int]]) -> None:
        with self._lock:
            for device, size in buffers.values():
                self._used[device] -= size

    def _room(self, device: int, free: int, total: int) -> bytes:
        if (known := self._free(device)) is not None:
            free = min(free, known)
        if self._limit is not None:
            free, total = min(free, self._limit - self._used[device]), min(total, self._limit)
        return PAIR.pack(free, total)

    def _connect_server(self) -> tuple[_Server, Connection]:
        """The spare, or else a new one.

        A second gets a try: the first may have been killed, or lost its port before it listened.
        """
        with self._lock:
            spare, self._spare = self._spare, None
        with contextlib.suppress(OSError):
            process = spare or _Server(self._command)
            return process, process.connect()
        process = _Server(self._command)
        return process, process.connect()

    def _give_back(self, server: _Server) -> None:
        if (status := server.status(_DYING_SECONDS)) is not None:
            self._report(
                f"ggml's server ended with status {status}. The next client gets a new one"
            )
        with self._lock:
            if status is None and self._spare is None:
                self._spare = server
                return
        server.close()
