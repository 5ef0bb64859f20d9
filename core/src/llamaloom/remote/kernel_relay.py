"""Runs a client's matrix products on the CPU backend's kernels, behind ggml's own server.

A kernel is a custom node, which holds the addresses of a function and of its parameters. So this
relay lives in the server's process. It packs the weights that the client has marked as they
arrive, and puts kernels in the place of the products by them. The client sees no difference.
"""

import contextlib
import socket
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..ggml import rpc
from ..ggml.buffers import ALIGNMENT
from ..ggml.types import TYPES
from ..hookspecs.kernels import Products
from . import protocol
from .graphs import GRAPH_ID
from .kernel_graph import GraphRewriter
from .protocol import ALLOCATION, PAIR, Address, Connection
from .tensors import WireTensor

_PIECE_BYTES = 1 << 18
_MIN_SCRATCH_BYTES = 1 << 20


def serve_with_kernels(
    address: Address,
    server: Address,
    products: Products,
    *,
    device: int,
    threads: int,
    report: Callable[[str], None],
) -> None:
    """Relay to ggml's server for one client after another. `device` is the CPU's number there."""
    # They outlive a client, because the server finishes the graph of one that has left.
    parameters: dict[bytes, Any] = {}
    with socket.create_server(address) as listener:
        while True:
            with (
                listener.accept()[0] as peer,
                contextlib.closing(protocol.await_server(server)) as upstream,
            ):
                relay = _KernelRelay(
                    Connection(peer), upstream, products, parameters, device=device, threads=threads
                )
                try:
                    while True:
                        relay.step()
                except ConnectionError:
                    continue
                except (OSError, KeyError, struct.error) as error:
                    report(f"a client's request is invalid: {protocol.reason(error)}")


class _KernelRelay:
    def __init__(
        self,
        client: Connection,
        server: Connection,
        products: Products,
        parameters: dict[bytes, Any],
        *,
        device: int,
        threads: int,
    ) -> None:
        self._client, self._server, self._products, self._device = client, server, products, device
        self._buffers: set[int] = set()  # Those on the CPU.
        self._packed: dict[int, int] = {}  # Each packed weight's buffer, by the weight's address.
        self._scratch, self._scratch_bytes = (0, 0), 0
        self._rewriter = GraphRewriter(
            products, self._packed, self._find_scratch, parameters, threads=threads
        )

    def step(self) -> None:
        client, server = self._client, self._server
        command, size = client.next_request()
        if command in (protocol.WRITE, protocol.WRITE_2D):
            self._write(command, size)
            return
        body = client.receive(size)
        if command == protocol.COMPUTE and self._packed:
            body = body[: GRAPH_ID.size] + self._rewriter.rewritten(body[GRAPH_ID.size :])
        elif command == protocol.FREE:
            self._forget(int.from_bytes(body, "little"))
        elif command in (protocol.MEMSET, protocol.READ_2D):
            self._refuse_packed(WireTensor.unpack(body))
        if command in protocol.UNANSWERED:
            server.tell(command, body)
        else:
            client.answer(self._answer(command, body))

    def _answer(self, command: int, body: bytes) -> bytes:
        if command == protocol.READ and self._rewriter.is_packed(source := WireTensor.unpack(body)):
            return self._read_unpacked(source, *PAIR.unpack_from(body, protocol.TENSOR_BYTES))
        if command == protocol.COPY and self._rewriter.is_packed(WireTensor.unpack(body)):
            return protocol.NO  # The client then reads it.
        answer = self._server.ask(command, body)
        if command == protocol.ALLOCATE and ALLOCATION.unpack(body)[0] == self._device:
            self._buffers.add(PAIR.unpack(answer)[0])
        elif command == protocol.ALIGNMENT:
            return max(int.from_bytes(answer, "little"), ALIGNMENT).to_bytes(8, "little")
        return answer

    def _write(self, command: int, size: int) -> None:
        start = self._client.receive(min(size, protocol.WRITE_START_BYTES))
        tensor, rest = WireTensor.unpack(start), size - len(start)
        if (
            command == protocol.WRITE
            and self._packs(tensor)
            and rest == tensor.rows * tensor.row_bytes
        ):
            self._packed[tensor.data] = tensor.buffer
            self._server.stream(command, size, start, self._packed_pieces(tensor))
        else:
            self._refuse_packed(tensor)
            self._server.stream(command, size, start, self._client.pieces(rest))

    def _packs(self, tensor: WireTensor) -> bool:
        """The client has left no room to pad the last panel."""
        return (
            bool(tensor.flags & rpc.PACKABLE)
            and tensor.buffer in self._buffers
            and all(tensor.ne)
            and tensor.ne[1] % self._products.panel == 0
            and self._products.packs(TYPES[tensor.type])
        )

    def _packed_pieces(self, tensor: WireTensor) -> Iterator[bytes]:
        panel, width = self._products.panel, tensor.row_bytes
        step = panel * max(1, _PIECE_BYTES // (panel * width))
        for first in range(0, tensor.rows, step):
            data = self._client.receive(min(step, tensor.rows - first) * width)
            rows = np.frombuffer(data, np.uint8).reshape(-1, width)
            self._products.pack(TYPES[tensor.type], rows, panels := np.zeros_like(rows))
            yield panels.tobytes()

    def _read_unpacked(self, weight: WireTensor, offset: int, size: int) -> bytes:
        """ggml reads a weight if a product by it is pinned to another device."""
        first, skipped = divmod(offset, weight.row_bytes)
        end = -(-(offset + size) // weight.row_bytes)
        if end > weight.rows:
            raise OSError("it reads beyond a tensor")
        if not size:
            return b""
        graph, numbers, rows = self._rewriter.unpacking(weight, end - first)
        values = np.arange(first, end, dtype=np.int32).tobytes()
        self._server.tell(protocol.WRITE, numbers.pack() + protocol.NO + bytes(8) + values)
        self._server.tell(protocol.COMPUTE, GRAPH_ID.pack(self._device, 0) + graph)
        return self._server.ask(protocol.READ, rows.pack() + PAIR.pack(skipped, size))

    def _refuse_packed(self, tensor: WireTensor) -> None:
        if self._rewriter.is_packed(tensor):
            raise OSError("it reaches into a packed weight")

    def _forget(self, buffer: int) -> None:
        self._buffers.discard(buffer)
        for address in [address for address, own in self._packed.items() if own == buffer]:
            del self._packed[address]

    def _find_scratch(self, size: int) -> tuple[int, int]:
        """A smaller buffer stays, for the graphs that use it. Doubling bounds the waste."""
        if size > self._scratch_bytes or not self._scratch_bytes:
            size = max(size, 2 * self._scratch_bytes, _MIN_SCRATCH_BYTES)
            buffer = self._server.ask(protocol.ALLOCATE, ALLOCATION.pack(self._device, size))[:8]
            if not any(buffer):
                raise OSError(f"there is no memory for the {size >> 20:,} MiB that it needs")
            self._scratch = PAIR.unpack(buffer + self._server.ask(protocol.BASE, buffer))
            self._scratch_bytes = size
        return self._scratch
