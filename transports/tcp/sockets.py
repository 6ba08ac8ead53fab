"""Moving a plan's runs through a socket.

The calls go to libc, since `socket.sendmsg` wants a Python object for each run, and making those takes
longer than sending small blocks does.
"""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from ..plan import Indices, Runs

_MAX_RUNS = os.sysconf("SC_IOV_MAX")
_PATIENCE = struct.pack("ll", 0, 50_000)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}
_WAIT_ALL, _NO_SIGNAL = int(socket.MSG_WAITALL), int(socket.MSG_NOSIGNAL)


class Stopped(Exception):
    """The caller's `stop` came true before all was moved."""


class _Message(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("runs", ctypes.c_void_p),
        ("run_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


_libc = ctypes.CDLL(None, use_errno=True)
for _call in (_libc.sendmsg, _libc.recvmsg):
    _call.argtypes, _call.restype = (ctypes.c_int, ctypes.POINTER(_Message), ctypes.c_int), ctypes.c_ssize_t


def configure(connection: socket.socket, timed_direction: int) -> None:
    """Blocking calls, which stay out of Python for long, but return every 50 ms to see if they should stop."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, timed_direction, _PATIENCE)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def hang_up(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Wakes any thread that is blocked on it, which `close` would not."""
    with suppress(OSError):
        connection.shutdown(how)


class Pump:
    """Moves the bytes of `runs`, which it uses up. After an exception, `moved` says how far it came."""

    def __init__(self, connection: socket.socket, *, sends: bool) -> None:
        self.moved = 0
        self._descriptor = connection.fileno()
        self._call, self._flags = (_libc.sendmsg, _NO_SIGNAL) if sends else (_libc.recvmsg, _WAIT_ALL)
        self._message = _Message()

    def run(self, runs: Runs, size: int, stop: Callable[[], bool]) -> None:
        message, address, index = self._message, runs.ctypes.data, 0
        ends: Indices | None = None
        self.moved = 0
        while True:
            if stop():
                raise Stopped
            message.runs, message.run_count = address + index * runs.strides[0], min(len(runs) - index, _MAX_RUNS)
            moved: int = self._call(self._descriptor, message, self._flags)
            if moved == 0:
                raise ConnectionError("the peer closed the connection")
            if moved < 0:
                if (code := ctypes.get_errno()) in (errno.EAGAIN, errno.EINTR):
                    continue
                raise OSError(code, os.strerror(code))
            self.moved += moved
            if self.moved == size:
                return
            ends = runs[:, 1].cumsum() if ends is None else ends
            index = int(ends.searchsorted(self.moved, "right"))
            left = ends[index] - self.moved
            runs[index] = runs[index, 0] + runs[index, 1] - left, left
