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

import numpy as np
from numpy.typing import NDArray

from ..memory import Loan

_MAX_RUNS = os.sysconf("SC_IOV_MAX")
_PATIENCE = struct.pack("ll", 0, 50_000)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}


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


def _function(library: ctypes.CDLL, name: str) -> Callable[[int, _Message, int], int]:
    function = library[name]
    function.argtypes, function.restype = (ctypes.c_int, ctypes.POINTER(_Message), ctypes.c_int), ctypes.c_ssize_t
    return function


_SEND = _function(ctypes.CDLL(None, use_errno=True), "sendmsg"), int(socket.MSG_NOSIGNAL)
_RECEIVE = _function(ctypes.CDLL(None, use_errno=True), "recvmsg"), int(socket.MSG_WAITALL)
# It cannot wait, so it keeps the GIL: getting that back from a busy thread would take 5 ms.
_SEND_NOW = _function(ctypes.PyDLL(None, use_errno=True), "sendmsg"), int(socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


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
    """Moves `size` bytes between a socket and the runs of a loan, which it uses up."""

    __slots__ = ("_descriptor", "_ends", "_index", "_keeper", "_runs", "_size", "left")

    def __init__(self, descriptor: int, loan: Loan, size: int) -> None:
        self.left = self._size = size
        self._descriptor = descriptor
        self._runs, self._keeper = loan
        self._index = 0
        self._ends: NDArray[np.int64] | None = None

    def send(self, stop: Callable[[], bool]) -> None:
        while self.left and not stop():
            self._step(*_SEND)

    def receive(self, stop: Callable[[], bool], on_part: Callable[[], None]) -> None:
        """Calls `on_part` each time that some bytes have arrived and more are to come."""
        while (before := self.left) and not stop():
            self._step(*_RECEIVE)
            if 0 < self.left < before:
                on_part()

    def send_what_fits(self) -> None:
        with suppress(OSError):  # `send` meets it again
            self._step(*_SEND_NOW)

    def _step(self, call: Callable[[int, _Message, int], int], flags: int) -> None:
        runs = self._runs
        address, numbers = runs.buffer_info()
        count = min(numbers // 2 - self._index, _MAX_RUNS)
        moved = call(self._descriptor, _Message(None, 0, address + 2 * runs.itemsize * self._index, count), flags)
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
