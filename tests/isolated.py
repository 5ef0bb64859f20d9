"""Runs pytest in the network namespace that `unshare --net` made, with its loopback device up."""

import fcntl
import socket
import struct
import sys

import pytest

_SET_FLAGS, _UP = 0x8914, 0x1  # SIOCSIFFLAGS and IFF_UP.

if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    sys.exit(pytest.main())
