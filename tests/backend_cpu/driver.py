"""Runs each node of the backend's kernels at once, in a process of driver.cpp."""

import struct
import subprocess
from dataclasses import dataclass

import numpy as np

from llamaloom.ggml.types import TYPES_BY_NAME
from llamaloom.hookspecs.kernels import Matrix
from llamaloom_backend_cpu.library import Library


@dataclass
class Node:
    data: np.ndarray
    shape: tuple
    kind: str = "F32"

    @classmethod
    def of(cls, values):
        kind = {"float32": "F32", "int32": "I32", "uint8": "I8"}[values.dtype.name]
        return cls(np.array(values, order="C").reshape(-1).view(np.uint8), values.shape, kind)

    @property
    def values(self):
        return self.data.view(np.float32).reshape(self.shape)


class NamedNodes(Library):
    """Gives a node's name where the real library gives its address."""

    def node(self, name):
        return name


class Driver:
    """A `hookspecs.kernels.Graph`."""

    threads = 3

    def __init__(self, command, panel):
        self.panel = panel
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def custom(self, function, parameters, sources, shape, kind="F32"):
        # As in ggml, a result starts as rubbish. These bytes are NaNs.
        result = Node(np.full(TYPES_BY_NAME[kind].nbytes(shape), 255, np.uint8), shape, kind)
        return self.run(function, parameters, result, sources)

    def view(self, tensor, shape, *, offset=0):
        return Node(tensor.data[4 * offset :][: 4 * np.prod(shape)], shape)

    def pack(self, kind, data):
        """From (rows, bytes), or (experts, rows, bytes)."""
        rows, size = data.shape[-2:]
        shape = rows, size // TYPES_BY_NAME[kind.name].block_bytes * kind.block
        packed = []
        for matrix in data.reshape(-1, rows, size):
            panels = Node(
                np.zeros(kind.nbytes((rows + -rows % self.panel, shape[1])), np.uint8), ()
            )
            self.run("pack", None, panels, [Node(matrix.reshape(-1), (kind.id, *shape))])
            packed.append(panels.data)
        node = Node(np.concatenate(packed), (), kind.name)
        return Matrix(node=node, type=kind, rows=rows, columns=shape[1])

    def close(self):
        self._process.communicate()
        assert self._process.returncode == 0

    def run(self, function, parameters, result, sources):
        nodes = [result, *(source or Node(np.empty(0, np.uint8), ()) for source in sources)]
        message = [_sized(f"loom_{function}\0".encode()), _sized(bytes(parameters or b""))]
        message.append(struct.pack("2q", self.threads, len(nodes)))
        message += [_sized(node.data.tobytes()) for node in nodes]
        for node in nodes:
            extents = (*node.shape[::-1], 1, 1, 1, 1)[:4]
            message.append(struct.pack("5q", TYPES_BY_NAME[node.kind].id, *extents))
        self._process.stdin.write(b"".join(message))
        self._process.stdin.flush()
        for node in nodes:
            node.data = np.frombuffer(
                answer := self._process.stdout.read(size := node.data.size), np.uint8
            )
            assert len(answer) == size, f"the driver died in {function}"
        return result


def _sized(data):
    return struct.pack("q", len(data)) + data
