"""Socket options, and vectored I/O between a socket and runs of memory.

The calls go straight to libc. `socket.sendmsg` needs a Python object for each run, and creating those takes longer than
sending small blocks.
"""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ..memory import BufferView

_MAX_RUNS = os.sysconf("SC_IOV_MAX")
_SOCKET_TIMEOUT = struct.pack("ll", 0, 50_000)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


class _MsgHdr(ctypes.Structure):
    """C's `struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint),
        ("runs", ctypes.c_void_p),
        ("run_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


def _libc_function(library: ctypes.CDLL, name: str) -> Callable[[int, _MsgHdr, int], int]:
    function = library[name]
    function.argtypes, function.restype = (ctypes.c_int, ctypes.POINTER(_MsgHdr), ctypes.c_int), ctypes.c_ssize_t
    return function


_SEND = _libc_function(ctypes.CDLL(None, use_errno=True), "sendmsg"), int(socket.MSG_NOSIGNAL)
_RECEIVE = _libc_function(ctypes.CDLL(None, use_errno=True), "recvmsg"), int(socket.MSG_WAITALL)
# This call never blocks, so it keeps the GIL. Getting the GIL back from a busy thread would take 5 ms.
_SEND_NOW = (
    _libc_function(ctypes.PyDLL(None, use_errno=True), "sendmsg"),
    int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT),
)


def configure(connection: socket.socket, timeout_option: int) -> None:
    """Set up a data connection. `timeout_option` is `SO_SNDTIMEO` or `SO_RCVTIMEO`.

    Calls block, so that they seldom need the GIL, but time out every 50 ms, so that the caller can check for a stop.
    """
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, timeout_option, _SOCKET_TIMEOUT)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def shut_down(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    """Shut a connection down, ignoring errors. Unlike `close`, this wakes any thread that is blocked on it."""
    with suppress(OSError):
        connection.shutdown(how)


class VectoredIO:
    """Moves `size` bytes between a socket and the runs of a view. It modifies the runs as it advances."""

    __slots__ = ("_descriptor", "_ends", "_index", "_owner", "_runs", "_size", "left")

    def __init__(self, descriptor: int, view: BufferView, size: int) -> None:
        self.left = self._size = size
        """The bytes that have not been moved yet."""
        self._descriptor = descriptor
        self._runs, self._owner = view
        self._index = 0
        self._ends: NDArray[np.int64] | None = None

    def send(self, stop: Callable[[], bool]) -> None:
        """Send until no bytes are left, or `stop` returns true."""
        while self.left and not stop():
            self._step(*_SEND)

    def receive(self, stop: Callable[[], bool], on_part: Callable[[], None]) -> None:
        """Receive until no bytes are left, or `stop` returns true. Call `on_part` after each partial read."""
        while (before := self.left) and not stop():
            self._step(*_RECEIVE)
            if 0 < self.left < before:
                on_part()

    def send_what_fits(self) -> None:
        """Send as much as the socket takes without blocking."""
        with suppress(OSError):  # The later `send` gets the same error, and reports it.
            self._step(*_SEND_NOW)

    def _step(self, call: Callable[[int, _MsgHdr, int], int], flags: int) -> None:
        """Make one system call, and advance the runs past the bytes that it moved."""
        runs = self._runs
        address, numbers = runs.buffer_info()
        count = min(numbers // 2 - self._index, _MAX_RUNS)
        moved = call(self._descriptor, _MsgHdr(None, 0, address + 2 * runs.itemsize * self._index, count), flags)
        if moved == 0:
            raise ConnectionError("the peer closed the connection")
        if moved < 0:
            if (code := ctypes.get_errno()) not in (errno.EAGAIN, errno.EINTR):
                raise OSError(code, os.strerror(code))
            return
        self.left -= moved
        if self.left:
            if self._ends is None:
                self._ends = np.frombuffer(runs, np.int64)[1::2].cumsum()
            done = self._size - self.left
            index = self._index = int(self._ends.searchsorted(done, "right"))
            rest = int(self._ends[index]) - done
            runs[2 * index] += runs[2 * index + 1] - rest
            runs[2 * index + 1] = rest
