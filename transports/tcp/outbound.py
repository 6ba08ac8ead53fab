"""The sending half: for each peer, one thread that writes frames and one that reads the answers."""

import socket
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..plugin import Listener, WriteOrder
from .wire import (
    FRAME_BYTES,
    GRANT,
    HEADER,
    LANDED,
    MAGIC,
    SCRATCH_BYTES,
    configure,
    hang_up,
    pump,
    pump_scratch,
)

_CONNECT_S = 5
_IDLE_S = 30
_ZEROS = memoryview(bytes(SCRATCH_BYTES))


@dataclass(slots=True, eq=False)
class _Write:
    order: WriteOrder
    token: bytes
    frames_unanswered: int
    started: bool = False
    reading: bool = False
    """The writing thread is inside its source blocks, so its end cannot be reported yet."""
    error: str | None = None


def _blocks_per_frame(order: WriteOrder) -> int:
    return max(1, FRAME_BYTES // order.pool.block_bytes)


class _Link:
    """One connection. When it breaks, all its writes fail and the next write makes a new one."""

    def __init__(self, address: tuple[str, int], lock: threading.Lock, listener: Listener) -> None:
        self.broken = False
        self.writes: dict[_Write, None] = {}
        """Those whose end has not been reported."""
        self._address = address
        self._lock = lock
        self._listener = listener
        self._wanted = threading.Condition(lock)
        self._queue: deque[_Write] = deque()
        self._frames: deque[_Write] = deque()
        self._socket = socket.socket()
        self.thread = threading.Thread(target=self._run, name="kvratchet-tcp-write", daemon=True)
        self.thread.start()

    def add(self, write: _Write) -> None:
        """With the lock held."""
        self.writes[write] = None
        self._queue.append(write)
        self._wanted.notify()

    def fail(self, why: str, which: Callable[[_Write], bool] = lambda _: True) -> None:
        with self._lock:
            failed = [write for write in self.writes if which(write)]
            for write in failed:
                write.error = write.error or why
        for write in failed:
            self._report_if_ended(write)

    def shut(self, why: str) -> None:
        with self._lock:
            self.broken = True
            self._wanted.notify()
            hang_up(self._socket)
        self.fail(why)

    def _report_if_ended(self, write: _Write) -> None:
        with self._lock:
            if write not in self.writes or write.reading or (write.frames_unanswered and write.error is None):
                return
            del self.writes[write]
        if write.error is None:
            self._listener.landed(write.order)
        else:
            self._listener.failed(write.order, write.error, in_doubt=write.started)

    def _run(self) -> None:
        answers = threading.Thread(target=self._read_answers, name="kvratchet-tcp-answers", daemon=True)
        why = "the connection was closed"
        try:
            self._socket.settimeout(_CONNECT_S)
            self._socket.connect(self._address)
            configure(self._socket, socket.SO_SNDTIMEO)
            answers.start()
            while write := self._next():
                self._send(write)
        except OSError as error:
            why = f"{self._address[0]}:{self._address[1]}: {error}"
        self.shut(why)
        if answers.ident is not None:
            answers.join()
        with self._lock:
            self._socket.close()

    def _next(self) -> _Write | None:
        with self._wanted:
            while not self.broken:
                if self._queue:
                    write = self._queue.popleft()
                    if write.error is None:
                        write.started = write.reading = True
                        return write
                elif not self._wanted.wait(_IDLE_S) and not self.writes:
                    self.broken = True
        return None

    def _send(self, write: _Write) -> None:
        order, step = write.order, _blocks_per_frame(write.order)
        header, size, unsent = b"", 0, 0
        try:
            for first in range(0, len(order.blocks), step):
                blocks = order.blocks[first : first + step]
                size = len(blocks) * order.pool.block_bytes
                header = HEADER.pack(MAGIC, write.token, order.offset + first, len(blocks), size)
                self._frames.append(write)
                views = [memoryview(header), *order.pool.views(blocks)]
                unsent = pump(self._socket.sendmsg, views, lambda: write.error is not None)
                if unsent:
                    break
        finally:
            write.reading = False
        self._report_if_ended(write)
        if unsent:
            self._finish_frame(header, size, unsent)

    def _finish_frame(self, header: bytes, size: int, unsent: int) -> None:
        """Pads a cancelled frame. Its room has failed, so nobody will use what lands."""
        if unsent > size:
            pump(self._socket.sendmsg, [memoryview(header)[size - unsent :]], lambda: self.broken)
        pump_scratch(self._socket.sendmsg, _ZEROS, min(unsent, size), lambda: self.broken)

    def _read_answers(self) -> None:
        try:
            while answers := self._socket.recv(4096):
                for answer in answers:
                    write = self._frames.popleft()
                    with self._lock:
                        write.frames_unanswered -= 1
                        if answer != LANDED[0]:
                            write.error = write.error or "the receiver had revoked its blocks"
                    self._report_if_ended(write)
            self.shut("the receiver closed the connection")
        except (OSError, IndexError) as error:
            self.shut(f"the connection broke: {error}")


class Outbound:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._lock = threading.Lock()
        self._links: dict[str, _Link] = {}
        self._ending: list[_Link] = []

    def write(self, order: WriteOrder) -> None:
        ip, port, token = GRANT.unpack(order.grant)
        write = _Write(order, token, frames_unanswered=-(-len(order.blocks) // _blocks_per_frame(order)))
        with self._lock:
            link = self._links.get(order.peer)
            if link is None or link.broken:
                self._sweep()
                link = self._links[order.peer] = _Link((socket.inet_ntoa(ip), port), self._lock, self._listener)
            link.add(write)

    def cancel(self, ticket: int) -> None:
        with self._lock:
            links = list(self._links.values())
        for link in links:
            link.fail("cancelled", lambda write: write.order.ticket == ticket)

    def close(self) -> None:
        with self._lock:
            links = [*self._links.values(), *self._ending]
        for link in links:
            link.shut("the node closed")
        for link in links:
            link.thread.join()

    def _sweep(self) -> None:
        self._ending += [self._links.pop(peer) for peer, link in list(self._links.items()) if link.broken]
        self._ending = [link for link in self._ending if link.thread.is_alive()]
