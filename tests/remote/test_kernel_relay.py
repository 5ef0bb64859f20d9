"""The relay in front of ggml's server, between a client and a server that the test plays."""

import contextlib
import gc
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaloom.ggml import rpc
from llamaloom.ggml.types import F16, F32
from llamaloom.plugins import installed_plugins
from llamaloom.plugins.backends import find_cpu
from llamaloom.remote import protocol
from llamaloom.remote.graphs import GRAPH_ID
from llamaloom.remote.kernel_graph import KernelNodes
from llamaloom.remote.kernel_relay import serve_with_kernels
from llamaloom.remote.tensors import WireTensor, pack_graph

BUFFER, BASE = 8, 1 << 20


class StoppedError(Exception):
    pass


def stop(message):
    raise StoppedError(message)


def product_requests(rows):
    """Those that allocate a weight, write it, and multiply by it."""
    shapes = (F16, (rows, 64)), (F32, (1, 64)), (F32, (1, rows))
    weight, x, y = tensors = [WireTensor.dense(16 * n, *one) for n, one in enumerate(shapes, 1)]
    for n, tensor in enumerate(tensors):
        tensor.buffer, tensor.data = BUFFER, BASE + (n << 16)
    weight.flags = rpc.PACKABLE
    y.op, y.flags, y.src = rpc.operation_number("MUL_MAT"), 16, [weight.id, x.id]
    return {
        protocol.ALLOCATE: protocol.ALLOCATION.pack(0, 1 << 20),
        protocol.WRITE: weight.pack() + bytes(9 + F16.nbytes((rows, 64))),
        protocol.COMPUTE: GRAPH_ID.pack(0, 1) + pack_graph([y.id], tensors),
    }


def serve_until(server, last):
    while True:
        command, size = server.next_request()
        server.receive(size)
        if command == last:
            return
        if command not in protocol.UNANSWERED:
            server.answer(BUFFER.to_bytes(protocol.ANSWER_SIZES[command], "little"))


def test_kernels_keep_their_parameters_when_a_client_leaves_in_the_middle_of_a_graph(monkeypatch):
    _, backend, cpu = find_cpu(installed_plugins())
    if not (products := backend.products(cpu.features)):
        pytest.skip("ggml's products serve on this CPU")
    parameters, custom = [], KernelNodes.custom

    def noting(self, function, given, *others):
        parameters.append(weakref.ref(given))
        return custom(self, function, given, *others)

    monkeypatch.setattr(KernelNodes, "custom", noting)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        addresses = protocol.unused_address(), protocol.Address(*listener.getsockname())
        relay = pool.submit(
            serve_with_kernels, *addresses, products, device=0, threads=1, report=stop
        )

        def connect():
            ends = protocol.await_server(addresses[0]), protocol.Connection(listener.accept()[0])
            return [stack.enter_context(contextlib.closing(end)) for end in ends]

        client, server = connect()
        for request in product_requests(products.panel).items():
            client.tell(*request)
        serve_until(server, protocol.COMPUTE)
        client.close()
        client, server = connect()  # ggml's server would still be computing.
        client.tell(protocol.CLEAR, bytes(9))
        serve_until(server, protocol.CLEAR)
        gc.collect()
        alive = [one() is not None for one in parameters]
        client.tell(protocol.FLASHES - 1, b"")
        assert isinstance(relay.exception(), StoppedError)
    assert alive == [True]
