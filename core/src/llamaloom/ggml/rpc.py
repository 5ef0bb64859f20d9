"""The client and server ends of ggml's RPC backend."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path

from .devices import Device, find_function, list_devices, load_library
from .library import ffi, lib, text

PROTOCOL = lib.RPC_PROTO_MAJOR_VERSION, lib.RPC_PROTO_MINOR_VERSION, lib.RPC_PROTO_PATCH_VERSION
PACKABLE = 1 << 30
"""A tensor flag of our own, which ggml only passes on: a worker may pack this weight for its
kernels, because it is written once and then only multiplied by."""


@functools.cache
def operation_number(name: str) -> int:
    """The number in the protocol of an operation that ggml has, such as MUL_MAT."""
    node = ffi.new("struct ggml_tensor *")
    for node.op in itertools.count():
        if text(lib.ggml_op_desc(node)) == name:
            break
    return int(node.op)


def is_remote(folder: Path) -> bool:
    """Whether the backend in a `native` folder gets its devices from workers."""
    backend, _ = load_library(folder)
    return bool(backend and find_function(backend, "ggml_backend_rpc_add_server"))


def remote_devices(folder: Path, endpoint: str) -> tuple[Device, ...]:
    """An RPC server's devices. ggml remembers them by the endpoint's text, for ever."""
    backend, library = load_library(folder)
    server = find_function(backend, "ggml_backend_rpc_add_server")(endpoint.encode())
    return list_devices(server, library.path.name) if server else ()


def serve(folder: Path, endpoint: str, devices: Sequence[Device], *, threads: int) -> None:
    """Serve one client at a time. It returns only if it fails, and cannot be interrupted."""
    start = find_function(load_library(folder)[0], "ggml_backend_rpc_start_server")
    start(endpoint.encode(), ffi.NULL, threads, len(devices), [d.handle for d in devices])
