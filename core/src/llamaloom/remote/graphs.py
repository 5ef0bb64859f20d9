"""The graphs that ggml's client believes a worker to hold, and those that it does hold.

The client sends a graph once, and from then on only its uid. But the server drops every graph when
any buffer is freed, and hangs up if it is asked for one of them. It would also keep a thousand
graphs that will never run again, at a megabyte each. So the relay keeps a compressed copy of each,
lets the worker hold the most recent ones under uids of its own, and sends the others again.
"""

import struct
import zlib
from collections import OrderedDict
from collections.abc import Callable

from . import protocol

GRAPH_ID = struct.Struct("<IQ")
"""A device and a uid: how the bodies of COMPUTE and RECOMPUTE start."""
_CLIENT_GRAPHS = 1024  # With so many, the client forgets them all. So would the server.
_MAX_HELD_GRAPHS, _MAX_HELD_BYTES = 1000, 16 << 20


class RemoteGraphs:
    """One device's graphs. `send` passes a command and its body on to the worker."""

    def __init__(self, device: int, send: Callable[[int, bytes], None]) -> None:
        self._device, self._send = device, send
        self._copies: dict[int, bytes] = {}  # By the client's uid, as is the next.
        self._held: OrderedDict[int, tuple[int, int]] = OrderedDict()  # The worker's uid, and size.
        self._held_bytes = 0
        self._unused: list[int] = []  # The worker's uids. A new graph replaces what one stood for.

    def compute(self, uid: int, nodes: bytes) -> None:
        if not uid:  # Neither side keeps it.
            self._send(protocol.COMPUTE, GRAPH_ID.pack(self._device, 0) + nodes)
            return
        if len(self._copies) >= _CLIENT_GRAPHS:
            self._copies.clear()
            self.dropped()
        self._upload(uid, nodes)
        self._copies[uid] = zlib.compress(nodes, 1)  # While the worker computes.

    def recompute(self, uid: int) -> None:
        if uid in self._held:
            self._held.move_to_end(uid)
            self._send(protocol.RECOMPUTE, GRAPH_ID.pack(self._device, self._held[uid][0]))
        else:
            self._upload(uid, zlib.decompress(self._copies[uid]))

    def dropped(self) -> None:
        """Note that the worker holds no graph now."""
        while self._held:
            self._evict()

    def _upload(self, uid: int, nodes: bytes) -> None:
        while self._held and (
            len(self._held) >= _MAX_HELD_GRAPHS or self._held_bytes + len(nodes) > _MAX_HELD_BYTES
        ):
            self._evict()
        theirs = self._unused.pop() if self._unused else len(self._held) + 1
        self._held[uid] = theirs, len(nodes)
        self._held_bytes += len(nodes)
        self._send(protocol.COMPUTE, GRAPH_ID.pack(self._device, theirs) + nodes)

    def _evict(self) -> None:
        theirs, size = self._held.popitem(last=False)[1]
        self._unused.append(theirs)
        self._held_bytes -= size
