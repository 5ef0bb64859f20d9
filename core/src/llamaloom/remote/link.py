"""The client's relay: a model's connection to one RPC worker."""

import contextlib
import itertools
import selectors
import socket
import threading
from collections.abc import Iterable, Iterator

from ..errors import ComputeError
from ..ggml.probes import FlashShape
from . import protocol
from .graphs import GRAPH_ID, RemoteGraphs
from .protocol import Address, Connection

_CONNECT_SECONDS, _GREETING_SECONDS, _PARTING_SECONDS = 10, 30, 2
_MAX_BUFFERED_BYTES = 1 << 15
# Answers that ggml's client accepts from a lost worker. Most others are zeros.
_EXCUSES = {protocol.ALIGNMENT: 64, protocol.LARGEST: 1 << 40, protocol.BASE: 1 << 12}
_EXCUSES |= {protocol.COPY: 1, protocol.WRITE_BY_HASH: 1}
_numbers = itertools.count()


class Link(threading.Thread):
    """Relays between ggml's client, which connects to `endpoint`, and the worker.

    Once the worker is lost, the link answers in its place. ggml then finishes what it was doing,
    with results that mean nothing, so call `check` before using any.
    """

    def __init__(self, address: Address) -> None:
        super().__init__(name=f"llamaloom link to {address}", daemon=True)
        self.address = address
        self._worker, greeting = _connect(address)
        self._greeting = protocol.greeting(hashes=protocol.wants_hashes(greeting))
        self._is_relay = protocol.is_relay(greeting)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._local = self._listener.getsockname()
        self.endpoint = f"127.0.0.1:{self._local[1]}#{next(_numbers)}"
        """ggml reads no further than the port, but tells servers apart by the whole text."""
        self._client: Connection | None = None
        self._graphs: dict[int, RemoteGraphs] = {}  # By device.
        self._failure = ""
        self._talking = threading.Lock()  # Held while an answer is awaited.
        self._relaying = threading.Lock()  # Held from the start of a request to its end.
        self._computing = self._closed = False
        self._unconfirmed = 0  # The bytes sent since the last answer.
        self.start()

    def check(self) -> None:
        if self._failure:
            raise ComputeError(
                f"The RPC worker {self.address} was lost: {self._failure}. See its log, start it "
                "again, and load the model again."
            )

    def probe(self) -> None:
        """Note a connection that the worker has closed, without sending or waiting."""
        if self._failure or self._closed or not self._talking.acquire(blocking=False):
            return
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._worker.socket, selectors.EVENT_READ)
                if selector.select(0):  # A worker says nothing unasked.
                    self._failure = "it closed the connection"
        finally:
            self._talking.release()

    def flashes(self, device: int, shape: FlashShape) -> bool | None:
        """Whether a device has such flash attention, or None if the worker cannot be asked."""
        if not self._is_relay:
            return None
        with self._relaying:
            answer = self._ask(protocol.FLASHES, protocol.FLASH_QUESTION.pack(device, *shape))
        self.check()
        return answer == protocol.YES

    def hang_up(self) -> None:
        if self.is_alive():  # After a fork it is not, and the connection is the parent's.
            with contextlib.suppress(OSError):
                self._worker.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """ggml must have freed all that it had on the worker.

        ggml does not wait for that, so this does: the next load is planned with the free memory.
        """
        if self._closed:
            return
        self._closed = True
        if client := self._client:
            with contextlib.suppress(OSError):
                client.socket.shutdown(socket.SHUT_RD)
        with contextlib.suppress(OSError):  # Wakes the thread, if it is still there.
            socket.create_connection(self._local).close()
        if threading.current_thread() is not self:
            self.join(_PARTING_SECONDS)
        self.hang_up()

    def run(self) -> None:
        # ggml connects anew for each question, for as long as it has no buffer on the worker.
        with self._listener, contextlib.closing(self._worker):
            while not self._closed:
                with contextlib.suppress(OSError), self._listener.accept()[0] as peer:
                    self._client = Connection(peer)
                    self._graphs.clear()
                    while True:
                        request = self._client.next_request()
                        with self._relaying:
                            self._relay(self._client, *request)
                if self._unconfirmed:
                    self._ask(protocol.DEVICE_COUNT, b"")

    def _relay(self, client: Connection, command: int, size: int) -> None:
        if command in (protocol.WRITE, protocol.WRITE_2D):
            tensor = client.receive(protocol.TENSOR_BYTES)
            # Reading no bytes waits for a GPU, as the write will.
            self._await_worker(size, protocol.READ, tensor + bytes(16))
            start = protocol.header(command, size) + tensor
            self._send(itertools.chain([start], client.pieces(size - len(tensor))))
            return
        body = client.receive(size)
        if command in (protocol.COMPUTE, protocol.RECOMPUTE):
            self._compute(command, body)
        elif command in protocol.UNANSWERED:
            self._tell(command, body)
            for graphs in self._graphs.values() if command == protocol.FREE else ():
                graphs.dropped()
        elif command == protocol.HELLO:
            client.answer(self._greeting)
        elif command == protocol.COMM_INIT:  # ggml then adds up partial results through here.
            client.answer(protocol.NO)
        else:
            client.answer(self._ask(command, body))

    def _compute(self, command: int, body: bytes) -> None:
        device, uid = GRAPH_ID.unpack_from(body)
        if device not in self._graphs:
            self._graphs[device] = RemoteGraphs(device, self._tell)
        if command == protocol.COMPUTE:
            self._graphs[device].compute(uid, body[GRAPH_ID.size :])
        else:
            self._graphs[device].recompute(uid)
        self._computing = True

    def _tell(self, command: int, body: bytes) -> None:
        self._await_worker(len(body), protocol.DEVICE_COUNT, b"")
        self._send([protocol.header(command, len(body)) + body])

    def _await_worker(self, size: int, command: int, body: bytes) -> None:
        """Ask this before sending much: data that a busy worker leaves unread would time out."""
        if self._computing and self._unconfirmed + size > _MAX_BUFFERED_BYTES:
            self._ask(command, body)

    def _send(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            self._unconfirmed += len(piece)
            with self._noting_loss():
                if not self._failure:
                    self._worker.socket.sendall(piece)

    def _ask(self, command: int, body: bytes) -> bytes:
        self._computing, self._unconfirmed = False, 0
        with self._noting_loss(), self._talking:
            if not self._failure:
                return self._worker.ask(command, body)
        if command == protocol.ALLOCATE:  # ggml's meta backend would abort on a refusal.
            return (1).to_bytes(8, "little") + body[-8:]
        return _EXCUSES.get(command, 0).to_bytes(protocol.answer_size(command, body), "little")

    @contextlib.contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = protocol.reason(error)


def _connect(address: Address) -> tuple[Connection, bytes]:
    """The connection, and the worker's greeting."""
    protocol.check_ggml()
    try:
        worker = Connection(socket.create_connection(address, _CONNECT_SECONDS))
    except (OSError, ValueError) as error:
        raise ComputeError(
            f"The RPC worker {address} cannot be reached: {protocol.reason(error)}. Start "
            "`llamaloom rpc-worker` there, with a --host that this machine can reach."
        ) from None
    try:
        worker.socket.settimeout(_GREETING_SECONDS)
        greeting = worker.ask(protocol.HELLO, protocol.NO_CAPABILITIES)
        if (version := tuple(greeting[:3])) != protocol.VERSION:
            theirs, ours = map(protocol.spelled, (version, protocol.VERSION))
            raise OSError(f"it speaks version {theirs} of the protocol, and this is {ours}")
    except OSError as error:
        worker.close()
        busy = isinstance(error, ConnectionError | TimeoutError)
        raise ComputeError(
            f"The RPC worker {address} cannot be used: {protocol.reason(error)}. "
            f"{'It may have too many clients, or be frozen. ' if busy else ''}Check that it is "
            "`llamaloom rpc-worker` of this release, and see its log."
        ) from None
    worker.socket.settimeout(None)
    return worker, greeting
