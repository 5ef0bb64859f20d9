"""A kernel library for a real model, whose nodes run in a Driver's process, as on another CPU."""

import ctypes
from types import SimpleNamespace

import numpy as np

from llamaloom.ggml.library import ffi, lib
from llamaloom.ggml.types import TYPES
from llamaloom_backend_cpu.attention import _Attention
from llamaloom_backend_cpu.library import Library
from llamaloom_backend_cpu.products import _Product
from tests.backend_cpu.driver import Node

NODE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_int, ctypes.c_void_p)
PARAMETERS = dict.fromkeys(["prepare", "multiply"], _Product)
PARAMETERS |= dict.fromkeys(["remember", "attend", "merge"], _Attention)


def memory(address, size):
    return np.frombuffer(ffi.buffer(ffi.cast("char *", address), size), np.uint8)


class ForwardingLibrary(Library):
    """Matrices must have whole panels, and the model one thread."""

    def __init__(self, path, driver):
        super().__init__(path)
        self._driver, self._own, self._callbacks = driver, Library(path), {}
        sizes = "loom_form", "loom_block_bytes", "loom_prepared_row_bytes"
        self.calls = SimpleNamespace(
            loom_pack=self._pack, **{name: self.calls[name] for name in sizes}
        )

    def constant(self, name):
        return self._driver.panel if name == "panel" else self._own.constant(name)

    def node(self, name):
        callback = NODE(lambda node, _, __, data: self._run(name, node, data))
        return ctypes.cast(self._callbacks.setdefault(name, callback), ctypes.c_void_p).value

    def _pack(self, kind, rows, count, columns, panels):
        blocks = count * columns // 256
        stored = TYPES[kind % self.constant("expanded")]
        size = blocks * 256 // stored.block * self.calls.loom_block_bytes(kind)
        source = Node(memory(rows.value, stored.nbytes((count, columns))), (kind, count, columns))
        packed = self._driver.run("pack", None, Node(np.zeros(size, np.uint8), ()), [source])
        memory(panels.value, size)[:] = packed.data

    def _run(self, name, address, data):
        node = ffi.cast("struct ggml_tensor *", address)
        tensors = [node, *node.src]
        own = [memory(t.data, lib.ggml_nbytes(t)) if t else None for t in tensors]
        copies = [
            Node(bytes_, tuple(t.ne)[::-1], TYPES[t.type].name) if t else None
            for t, bytes_ in zip(tensors, own, strict=True)
        ]
        parameters = PARAMETERS[name].from_address(data) if data else None
        self._driver.run(name, parameters, copies[0], copies[1:])
        for changed in (0, 1) if name == "remember" else (0,):
            own[changed][:] = copies[changed].data
